# R's values for models of grouped rows. Usage: Rscript grouped.R grouped.json
suppressMessages({ library(jsonlite); library(fixest); library(lme4); library(survival) })
packages <- c("fixest", "alpaca", "survival", "lme4")
out <- list(versions = sapply(packages, function(p) format(packageVersion(p)), simplify = FALSE))
errors <- function(vcov) unname(sqrt(diag(as.matrix(vcov))))

# Answers of 316 people to 24 items (De Boeck and Wilson 2004), from lme4.
answers <- transform(VerbAgg, y = as.numeric(r2 == "Y"), angry = (mode == "do") * Anger / 10,
                     male = (situ == "self") * (Gender == "M"), shout = (btype == "shout") * (Gender == "M"))
formula <- y ~ angry + male + shout | id + item
for (link in c("logit", "probit", "cloglog")) {
  fit <- feglm(formula, answers, binomial(link), glm.tol = 3e-13, glm.iter = 500, fixef.tol = 1e-11, notes = FALSE)
  out$fixest[[link]] <- list(
    estimate = unname(coef(fit)), model = errors(vcov(fit, "iid", ssc = ssc(K.adj = FALSE))),
    clustered = errors(vcov(fit, ~id)), nobs = nobs(fit), loglik = c(logLik(fit)),
    item_effects = as.list(fixef(fit, notes = FALSE, fixef.tol = 1e-10)$item))
}
fit <- feols(formula, answers, fixef.tol = 1e-11)
out$fixest$linear <- list(
  estimate = unname(coef(fit)), model = errors(vcov(fit, "iid")), HC1 = errors(vcov(fit, "hetero")),
  clustered = errors(vcov(fit, ~id)), r_squared = unname(r2(fit, "r2")))
# alpaca averages the bias of an effect over fewer rows than the effect, unless it drops none.
varying <- subset(answers, ave(y, id, FUN = var) > 0)
for (link in c("logit", "probit")) {
  control <- alpaca::feglmControl(dev.tol = 1e-14, center.tol = 1e-12, iter.max = 500)
  fit <- alpaca::biasCorr(alpaca::feglm(formula, varying, binomial(link), control = control))
  out$alpaca[[link]] <- list(
    estimate = unname(coef(fit)), std_error = errors(vcov(fit)), effects = unname(coef(alpaca::getAPEs(fit))))
}

describe <- function(fit) list(estimate = unname(coef(fit)), std_error = errors(vcov(fit)), loglik = fit$loglik[2])
tight <- coxph.control(eps = 1e-13, toler.chol = 1e-14)
out$clogit$infert <- describe(clogit(case ~ spontaneous + induced + strata(stratum), infert, control = tight))
out$clogit$answers <- describe(clogit(y ~ angry + situ + btype + strata(id), answers, control = tight))

control <- glmerControl("bobyqa", tolPwrss = 1e-13, optCtrl = list(rhoend = 1e-10))
for (link in c("logit", "probit", "cloglog")) for (points in c(1, 25)) {
  fit <- glmer(cbind(incidence, size - incidence) ~ period + (1 | herd), cbpp, binomial(link),
               nAGQ = points, control = control)
  out$glmer[[paste(link, points)]] <- list(
    estimate = unname(fixef(fit)), std_error = errors(vcov(fit)), sd = unname(getME(fit, "theta")),
    modes = ranef(fit)$herd[, 1], fitted = unname(fitted(fit)), loglik = c(logLik(fit)))
}
write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE)
