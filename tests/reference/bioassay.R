# R's values for assays. Usage: Rscript bioassay.R bioassay.json
# The data are drc's `selenium` (Jeske, Xu, Blessinger, Jensen and Trumble 2009).
suppressMessages({ library(jsonlite); library(drc) })
data <- transform(subset(selenium, type <= 2), type = c("selenate", "selenite")[type])
out <- list(versions = list(R = format(getRversion()), drc = format(packageVersion("drc"))))
cdfs <- list(probit = pnorm, logit = plogis, cloglog = function(eta) -expm1(-exp(eta)))
for (link in names(cdfs)) {
  deviance <- function(b) {
    eta <- b[1] + b[2] * (data$type == "selenite") + b[3] * (log(data$conc) - 5)
    -sum(dbinom(data$dead, data$total, b[4] + (1 - b[4]) * cdfs[[link]](eta), log = TRUE))
  }
  b <- nlminb(c(0, 0, 1, 0.05), deviance, lower = c(-9, -9, 0.01, 1e-4), upper = c(9, 9, 9, 0.5),
              control = list(rel.tol = 1e-15, x.tol = 1e-12))$par
  shift <- diag(4)
  shift[1, 3] <- -5
  vcov <- shift %*% solve(optimHess(b, deviance, control = list(ndeps = rep(1e-5, 4)))) %*% t(shift)
  out[[link]] <- list(estimate = c(shift %*% b), std_error = sqrt(diag(vcov)), loglik = -deviance(b))
}
fit <- drm(dead / total ~ conc, type, total, data, type = "binomial", fct = LL.3u(),
           pmodels = list(~1, ~1, ~ type - 1), start = c(-1.2, 0.02, 250, 360), control = drmc(relTol = 1e-14))
doses <- ED(fit, c(50, 90), display = FALSE)
out$drc <- list(loglik = c(logLik(fit)), dose = unname(doses[, 1]), dose_error = unname(doses[, 2]),
                ratio = unname(EDcomp(fit, c(50, 50), display = FALSE)[1, 1:2]))
write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE, pretty = TRUE)
