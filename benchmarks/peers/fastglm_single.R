# Time one fit. Prints the median seconds, the coefficients and their standard errors.
# Usage: Rscript fastglm_single.R DATA_PATH ROW_COUNT COLUMN_COUNT LINK TOLERANCE REPEAT_COUNT
# DATA_PATH holds y and then the columns of X, as float64.
suppressMessages(library(fastglm))
args <- commandArgs(TRUE)
n <- as.integer(args[2])
data <- matrix(readBin(args[1], "double", n * (as.integer(args[3]) + 1)), n)
y <- data[, 1]
X <- data[, -1]
family <- binomial(args[4])
seconds <- numeric(as.integer(args[6]))
for (i in seq_along(seconds)) {
  start <- Sys.time()
  # Method 2 is the Cholesky decomposition, fastglm's fastest.
  fit <- fastglmPure(X, y, family, method = 2, tol = as.numeric(args[5]))
  seconds[i] <- as.numeric(Sys.time() - start, units = "secs")
}
cat(sprintf("%.17g", c(median(seconds), fit$coefficients, fit$se)))
