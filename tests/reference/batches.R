# R's values for Firth's penalty and for scans. Usage: Rscript batches.R batches.json
suppressMessages({ library(jsonlite); library(brglm2); library(logistf) })
data <- MASS::birthwt
data$rare <- as.numeric(seq_len(nrow(data)) %in% c(3, 40, 77))  # None has the outcome.
data$gappy <- ifelse(seq_len(nrow(data)) %% 5 == 0, NA, data$ptl)
tight <- glm.control(epsilon = 1e-15, maxit = 200)
out <- list(versions = sapply(c("base", "brglm2", "logistf"), function(p) format(packageVersion(p)), simplify = FALSE))

for (link in c("logit", "probit", "cloglog", "cauchit")) {
  fit <- glm(low ~ lwt + smoke + rare, binomial(link), data, method = "brglmFit",
    type = "MPL_Jeffreys", epsilon = 1e-12, maxit = 5000, start = c(0, 0, 0, 0), slowit = 0.5)
  stopifnot(fit$converged)
  out$jeffreys[[link]] <- list(coef = coef(fit), se = sqrt(diag(vcov(fit))), loglik = logLik(fit)[1])
}

for (link in c("logit", "probit")) for (name in c("age", "ht", "gappy")) {
  rows <- data[!is.na(data[[name]]), ]
  null <- glm(low ~ lwt + smoke, binomial(link), rows, control = tight)
  full <- glm(reformulate(c("lwt", "smoke", name), "low"), binomial(link), rows, control = tight)
  out$scan[[link]][[name]] <- list(estimate = coef(full)[[4]], nobs = nrow(rows),
    lr = null$deviance - full$deviance, score = anova(null, full, test = "Rao")$Rao[2])
}

firth <- logistf(low ~ lwt + smoke + rare, data,
  control = logistf.control(maxit = 500, lconv = 1e-12, gconv = 1e-10, xconv = 1e-10))
out$penalised <- list(estimate = coef(firth)[["rare"]], p_value = firth$prob[["rare"]], loglik = firth$loglik[["full"]])
write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE, pretty = TRUE)
