# Print the median seconds of a fit with groups, and then each estimate and its standard error.
# The arguments are a CSV file, a package and a formula. Each value of `replicate` is fitted alone.
arguments <- commandArgs(TRUE)
suppressMessages(library(arguments[2], character.only = TRUE))
data <- read.csv(arguments[1])
parts <- if (is.null(data$replicate)) list(data) else split(data, data$replicate)
formula <- as.formula(arguments[3])
fit_part <- switch(arguments[2],
  fixest = function(part) {
    fit <- feglm(formula, part, binomial(), "iid", ssc = ssc(K.adj = FALSE), notes = FALSE,
                 nthreads = parallel::detectCores())
    rbind(coef(fit), se(fit))
  },
  survival = function(part) t(coef(summary(clogit(update(formula, ~ . + strata(id)), part)))[, c(1, 3)]),
  lme4 = function(part) t(coef(summary(glmer(formula, part, binomial(), nAGQ = 11)))[, 1:2]))
seconds <- numeric(3)
for (i in 1:3) {
  start <- Sys.time()
  values <- suppressMessages(lapply(parts, fit_part))
  seconds[i] <- as.numeric(Sys.time() - start, units = "secs")
}
cat(sprintf("%.17g", c(median(seconds), unlist(values))))
