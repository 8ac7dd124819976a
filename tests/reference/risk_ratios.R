# R's values for risk ratios and differences. Usage: Rscript risk_ratios.R risk_ratios.json
suppressMessages({ library(jsonlite); library(sandwich); library(clubSandwich) })
data <- transform(MASS::birthwt, site = pmin(seq_along(low) %% 17, 8), shift = (seq_along(low) %% 7 - 3) / 100)
tight <- glm.control(epsilon = 1e-16, maxit = 2000)
out <- list(versions = list(R = format(getRversion())))
for (link in c("log", "identity")) {
  start <- c(if (link == "log") -1 else 0.3, 0, 0)
  fit <- suppressWarnings(glm(low ~ smoke + ui + offset(shift), binomial(link), data, start = start, control = tight))
  out[[link]] <- list(estimate = unname(coef(fit)), std_error = unname(sqrt(diag(vcov(fit)))), loglik = c(logLik(fit)))
}
formula <- low ~ factor(race) + lwt + smoke + ht + ui + ptl
out$glm_error <- tryCatch(glm(formula, binomial("log"), data), error = conditionMessage)
fit <- glm(formula, poisson, data, control = glm.control(epsilon = 1e-14))
errors <- function(vcov) unname(sqrt(diag(as.matrix(vcov))))
out$poisson <- list(
  estimate = unname(coef(fit)), HC0 = errors(sandwich(fit)), HC3 = errors(vcovHC(fit)),
  clustered = errors(vcovCL(fit, data$site)), CR2 = errors(vcovCR(fit, data$site, "CR2")),
  above_one = sum(fitted(fit) > 1))
write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE, pretty = TRUE)
