# R's values for validation. Usage: Rscript validation.R validation.json
suppressMessages({ library(jsonlite); library(rms); library(pROC) })
train <- MASS::Pima.tr
test <- MASS::Pima.te
y <- as.numeric(test$type == "Yes")
tight <- glm.control(epsilon = 1e-14, maxit = 100)
formula <- type ~ glu + bmi + ped + age
out <- list(versions = sapply(c("base", "rms", "pROC"), function(p) format(packageVersion(p)), simplify = FALSE))
predict_test <- function(formula, link = "logit")
  predict(glm(formula, binomial(link), train, control = tight), test, type = "response")
get_roc <- function(p) roc(y, p, direction = "<", quiet = TRUE)

for (link in c("logit", "probit")) {
  p <- predict_test(formula, link)
  indexes <- val.prob(p, y, pl = FALSE)
  intercept <- coef(summary(glm(y ~ offset(qlogis(p)), binomial, control = tight)))[1, 1:2]
  slope <- coef(summary(glm(y ~ qlogis(p), binomial, control = tight)))[2, 1:2]
  out$external[[link]] <- list(
    auc = c(indexes[["C (ROC)"]], sqrt(var(get_roc(p)))), auc_interval = as.numeric(ci.auc(get_roc(p)))[-2],
    exact_auc = as.numeric(auc(get_roc(p))), brier = c(indexes[["Brier"]], t.test((y - p)^2)$stderr),
    log_loss = with(t.test(-dbinom(y, 1, p, log = TRUE)), c(estimate[[1]], stderr)),
    calibration_intercept = unname(intercept), calibration_slope = c(indexes[["Slope"]], slope[[2]]),
    observed_expected = sum(y) / sum(p))
}

paired <- roc.test(get_roc(predict_test(formula)), get_roc(predict_test(type ~ glu + npreg)), method = "delong")
out$paired <- list(z = paired$statistic[[1]], p_value = paired$p.value, interval = as.numeric(paired$conf.int))

set.seed(1)
indexes <- validate(lrm(formula, train, x = TRUE, y = TRUE), B = 20000)
out$bootstrap <- lapply(c(dxy = "Dxy", slope = "Slope", brier = "B"),
  function(name) as.list(indexes[name, c("index.orig", "optimism")]))
write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE, pretty = TRUE)
