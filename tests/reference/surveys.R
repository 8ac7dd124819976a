# R's values for complex surveys. Usage: Rscript surveys.R surveys.json
suppressMessages({ library(jsonlite); library(survey) })
# The tests give the public data the same artificial designs.
patients <- transform(survival::nwtco, stratum = 75 + seqno %% 15, weight = 1 + seqno %% 7)
patients <- transform(patients, unit = 1 + seqno %% ifelse(stratum == 86, 7, 2))
patients$rel[patients$seqno %% 11 == 0] <- NA
births <- transform(MASS::birthwt, ward = seq_along(low) %% 17, svy = 1 + seq_along(low) %% 5 * 0.7)
births$population <- c(400, 60, 90)[births$race]
tight <- glm.control(epsilon = 1e-14, maxit = 200)
out <- list(versions = list(survey = format(packageVersion("survey"))))
record <- function(formula, design, family = quasibinomial()) {
  fit <- svyglm(formula, design, family = family, control = glm.control(epsilon = 1e-14, maxit = 200))
  list(estimate = unname(coef(fit)), std_error = unname(SE(fit)), df = degf(fit$survey.design))
}
formula <- rel ~ factor(stage) + age
design <- svydesign(~unit, strata = ~stratum, weights = ~weight, nest = TRUE, data = patients)
out$nested <- record(formula, design)
out$probit <- record(formula, design, quasibinomial("probit"))
out$linear <- record(formula, design, gaussian())
out$poisson <- record(formula, design, quasipoisson())
out$subset <- record(rel ~ age, subset(design, stage == 4 & age > 100))
out$rows <- record(formula, svydesign(~1, strata = ~stratum, weights = ~weight, data = patients))
fit <- svyglm(formula, design, family = quasibinomial(), control = tight)
out$stage_p_value <- c(regTermTest(fit, ~factor(stage), df = degf(design))$p)
out$prevalence <- c(SE(svymean(~rel, design, na.rm = TRUE)))

formula <- low ~ lwt + smoke
out$fpc <- record(formula, svydesign(~1, strata = ~race, weights = ~svy, fpc = ~population, data = births))
out$cluster_fpc <- record(formula, svydesign(~ward, weights = ~svy, fpc = rep(757, 189), data = births))

# The tests build the same replicate weights.
weights <- outer(1:189, 1:20, function(i, r) 0.5 + (i * r * 7 + i %/% r) %% 11 / 10) * births$svy
for (type in c("JK1", "BRR", "bootstrap", "ACS")) {
  design <- suppressWarnings(svrepdesign(
    data = births, repweights = weights, weights = ~svy, type = type, mse = type == "ACS",
    scale = if (type == "JK1") 19 / 20))
  out[[type]] <- record(formula, design)
}
out$ACS_linear <- record(formula, design, gaussian())
out$ACS_subset <- record(formula, subset(design, age > 20))
write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE, pretty = TRUE)
