# R's values for ratios and contrasts of margins. Usage: Rscript contrasts.R contrasts.json
suppressMessages({ library(jsonlite); library(marginaleffects); library(car); library(sandwich) })
options(marginaleffects_numDeriv = list(method = "Richardson"), marginaleffects_safe = FALSE)
data <- transform(MASS::birthwt, race = factor(race))
tight <- glm.control(epsilon = 1e-15, maxit = 200)
out <- list(versions = sapply(c("base", "marginaleffects", "car"), function(p) format(packageVersion(p)), simplify = FALSE))
keep <- function(table) list(estimate = I(table$estimate), std_error = I(table$std.error))

for (link in c("logit", "probit")) {
  fit <- glm(low ~ lwt * smoke + race + log(age), binomial(link), data, control = tight)
  variables <- list(lwt = 1, race = "reference", smoke = c(0, 1))
  grid <- list(race = levels(data$race))
  out[[link]] <- list(
    ratio = keep(avg_comparisons(fit, variables = variables, comparison = "ratioavg")),
    log_ratio = keep(avg_comparisons(fit, variables = variables, comparison = "lnratioavg")),
    log_odds_ratio = keep(avg_comparisons(fit, variables = variables, comparison = "lnoravg")),
    elasticity = keep(avg_slopes(fit, variables = c("age", "lwt"), slope = "eyex", eps = 1e-4)),
    semi_elasticity = keep(avg_slopes(fit, variables = c("age", "lwt"), slope = "eydx", eps = 1e-4)),
    change = keep(avg_comparisons(fit, variables = list(age = 5), comparison = "ratioavg")),
    pairwise = keep(avg_comparisons(fit, variables = "smoke", by = "race", hypothesis = ~pairwise)),
    reference = keep(avg_predictions(fit, variables = grid, hypothesis = ~reference)),
    sequential = keep(avg_predictions(fit, variables = grid, hypothesis = ratio ~ sequential)),
    matrix = keep(avg_predictions(fit, variables = grid, hypothesis = cbind(c(1, -2, 1), c(0, 1, 1)))),
    "function" = keep(avg_predictions(fit, variables = grid, hypothesis = "(b3 - b1) / (b2 - b1) = 0")),
    coefficients = unname(unlist(deltaMethod(coef(fit), "exp(race2) / race3", vcov(fit))[1:2])),
    vif = unname(vif(fit)[, 1]),
    variable = anova(update(fit, ~ . - smoke - lwt:smoke), fit)$Deviance[2])
}
write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE, pretty = TRUE)
