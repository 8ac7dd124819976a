# R's values for what reference.R leaves out. Usage: Rscript statistics.R statistics.json
suppressMessages({
  library(jsonlite); library(sandwich); library(marginaleffects); library(logistf); library(splines)
})
tight <- glm.control(epsilon = 1e-15, maxit = 200)
se <- function(v) unname(sqrt(diag(v)))
table_of <- function(x) list(estimate = x$estimate, std_error = x$std.error)
packages <- c("base", "sandwich", "marginaleffects", "logistf", "MASS")
out <- list(versions = sapply(packages, function(p) format(packageVersion(p)), simplify = FALSE))

# As in load_births in tests/support/reference_values.py.
data <- MASS::birthwt
row <- seq_len(nrow(data))
data <- transform(data, race = factor(race), ward = row %% 17, month = row %% 12,
                  svy = 1 + row %% 5 * 0.7, shift = (row %% 7 - 3) / 10, share = bwt / 5000)
model <- low ~ race + lwt + smoke + age

for (link in c("logit", "probit", "cloglog")) {
  fit <- glm(model, binomial(link), data, offset = shift, control = tight)
  null <- glm(low ~ 1, binomial(link), data, offset = shift, control = tight)
  weighted <- glm(model, quasibinomial(link), data, weights = svy, offset = shift, control = tight)
  fraction <- glm(update(model, share ~ .), quasibinomial(link), data, control = tight)
  eta <- fit$linear.predictors
  bent <- glm(update(model, ~ . + I(pmax(eta, 0)^2) + I(pmin(eta, 0)^2)), binomial(link), data,
              offset = shift, control = tight)
  out[[link]] <- list(
    two_way = se(vcovCL(fit, ~ ward + month, type = "HC0")),
    cluster_hc1 = se(vcovCL(fit, ~ ward, type = "HC1")),
    lr = drop1(fit, test = "LRT")$LRT[-1], score = drop1(fit, test = "Rao")$`Rao score`[-1],
    model_lr = null$deviance - fit$deviance, model_score = anova(null, fit, test = "Rao")$Rao[2],
    link_score = anova(fit, bent, test = "Rao")$Rao[2], link_lr = fit$deviance - bent$deviance,
    residuals = sapply(c("deviance", "pearson", "response"),
                       function(type) unname(head(residuals(fit, type))), simplify = FALSE),
    standardized = unname(head(rstandard(fit, type = "pearson"))),
    weighted = list(coef = unname(coef(weighted)), HC0 = se(vcovHC(weighted, "HC0")),
                    HC3 = se(vcovHC(weighted, "HC3")),
                    cluster = se(vcovCL(weighted, ~ ward, type = "HC0")),
                    effects = table_of(avg_slopes(weighted, variables = "lwt", wts = data$svy,
                                                  vcov = "HC0", numderiv = "richardson"))),
    fraction = list(coef = unname(coef(fraction)), HC0 = se(vcovHC(fraction, "HC0")),
                    quasi = se(vcov(fraction)), deviance = deviance(fraction)))
}

# marginaleffects gives zero slopes through poly() and bs() here, so the first is written out and
# the second is differentiated by hand.
rich <- glm(low ~ age + I(age^2) + log(lwt) * race + smoke * ftv, binomial("probit"), data, control = tight)
spline <- glm(low ~ bs(lwt, df = 5) + smoke, binomial, data, control = tight)
mean_at <- function(h) mean(suppressWarnings(predict(spline, transform(data, lwt = lwt + h), "response")))
slopes_of <- function(fit, ..., newdata = data)
  table_of(do.call(avg_slopes, list(fit, ..., newdata = newdata, numderiv = "richardson")))
out$effects <- list(
  all = sapply(c("age", "lwt", "race", "smoke", "ftv"),
               function(v) slopes_of(rich, variables = v), simplify = FALSE),
  by_race = slopes_of(rich, variables = "lwt", by = "race"),
  at_30 = slopes_of(rich, variables = "lwt", newdata = transform(data, age = 30, smoke = 1)),
  change = table_of(avg_comparisons(rich, variables = list(lwt = 20), newdata = data, numderiv = "richardson")),
  spline = list(estimate = (mean_at(1e-4) - mean_at(-1e-4)) / 2e-4))

ols <- lm(model, data)
p <- fitted(ols)
wls <- lm(model, data, weights = 1 / (pmax(p, 0) * (1 - p) + (p <= 0) * 0.0099))
out$linear <- list(coef = unname(coef(ols)), model = se(vcov(ols)), outside = sum(p < 0 | p > 1),
  HC1 = se(vcovHC(ols, "HC1")), HC3 = se(vcovHC(ols, "HC3")), cluster = se(vcovCL(ols, ~ ward)),
  r_squared = summary(ols)$r.squared, sigma = sigma(ols),
  wls = list(coef = unname(coef(wls)), model = se(vcov(wls)), HC0 = se(vcovHC(wls, "HC0"))))

menarche <- MASS::menarche
grouped <- cbind(Menarche, Total - Menarche) ~ Age
quasi <- glm(grouped, quasibinomial, menarche, control = tight)
fit <- glm(grouped, binomial, menarche, control = tight)
dose <- MASS::dose.p(fit, p = c(0.1, 0.5))
logged <- MASS::dose.p(glm(update(grouped, ~ log(Age)), binomial("probit"), menarche, control = tight))
share <- with(menarche, pmin(pmax(Menarche, 0.5), Total - 0.5) / Total)
berkson <- lm(qnorm(share) ~ Age, menarche, weights = Total * dnorm(qnorm(share))^2 / (share * (1 - share)))
out$menarche <- list(
  quasi = list(se = se(vcov(quasi)), dispersion = summary(quasi)$dispersion,
               lr = drop1(quasi, test = "LRT")$`scaled dev.`[2], cooks = unname(head(cooks.distance(quasi)))),
  residuals = unname(residuals(fit, "deviance")),
  dose = list(estimate = c(dose), std_error = c(attr(dose, "SE"))),
  log_dose = list(estimate = c(logged), std_error = c(attr(logged, "SE"))),
  berkson = list(coef = unname(coef(berkson)), se = se(summary(berkson)$cov.unscaled), chi2 = deviance(berkson)))

firth <- logistf(model, data, control = logistf.control(maxit = 500, lconv = 1e-12, gconv = 1e-10, xconv = 1e-10))
out$firth <- list(lr = unname(drop1(firth)[, "ChiSq"]), model_lr = 2 * unname(firth$loglik["full"] - firth$loglik["null"]))

# Hosmer and Lemeshow's test, cut as the package ResourceSelection cuts it.
p <- fitted(glm(model, binomial, data, control = tight))
bin <- cut(p, unique(quantile(p, 0:10 / 10)), include.lowest = TRUE)
observed <- xtabs(cbind(1 - data$low, data$low) ~ bin)
expected <- xtabs(cbind(1 - p, p) ~ bin)
out$hosmer_lemeshow <- list(statistic = sum((observed - expected)^2 / expected), trials = unname(rowSums(observed)))
write_json(out, commandArgs(TRUE)[1], digits = I(12), auto_unbox = TRUE)
