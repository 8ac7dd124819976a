# R's CR2 and CR3 covariances. Usage: Rscript few_clusters.R few_clusters.json
suppressMessages({ library(jsonlite); library(clubSandwich); library(sandwich) })
data <- transform(MASS::birthwt, ward = seq_along(low) %% 17, shift = (seq_along(low) %% 7 - 3) / 10)
data <- transform(data, site = pmin(ward, 8), race = factor(race))
tight <- glm.control(epsilon = 1e-15, maxit = 200)
out <- list(versions = sapply(c("clubSandwich", "sandwich"), function(p) format(packageVersion(p)), simplify = FALSE))
record <- function(fit, cluster, tested = 2:3, rows = TRUE) {
  vcov <- vcovCR(fit, cluster, type = "CR2")
  table <- coef_test(fit, vcov)[rows, ]
  joint <- Wald_test(fit, constrain_zero(tested), vcov, test = "HTZ")
  list(std_error = table$SE, df = table$df_Satt, p_value = table$p_Satt, joint = c(joint$df_denom, joint$p_val))
}
formula <- low ~ race + lwt + smoke + offset(shift)
for (link in c("logit", "cloglog")) {
  fit <- glm(formula, binomial(link), data, control = tight)
  out[[link]] <- record(fit, data$site)
  refits <- sapply(0:8, function(g) coef(update(fit, data = data[data$site != g, ])))
  out[[link]]$jackknife <- unname(sqrt(8 / 9 * rowSums((refits - coef(fit))^2)))
}
fit <- lm(low ~ race + lwt + smoke, data)
out$linear <- record(fit, data$site)
out$linear$jackknife <- unname(sqrt(diag(vcovJK(fit, data$site, center = "estimate"))))
out$dummies <- record(glm(low ~ lwt + smoke + factor(site), binomial, data, control = tight), data$site, rows = 2:3)
fit <- glm(cbind(ncases, ncontrols) ~ as.numeric(alcgp) + as.numeric(tobgp), binomial, esoph, control = tight)
out$grouped <- record(fit, factor(esoph$agegp, ordered = FALSE))
write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE, pretty = TRUE)
