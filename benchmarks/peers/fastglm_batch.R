# Time a loop over a batch. Prints the seconds, then the coefficients and standard errors of the
# first VERIFIED_COUNT members. KIND is "many", "bootstrap" or "scan".
# Usage: Rscript fastglm_batch.R DATA_PATH KIND ROW_COUNT COLUMN_COUNT MEMBER_COUNT LINK \
#          TOLERANCE VERIFIED_COUNT
suppressMessages(library(fastglm))
args <- commandArgs(TRUE)
n <- as.integer(args[3])
p <- as.integer(args[4])
member_count <- as.integer(args[5])
family <- binomial(args[6])
tolerance <- as.numeric(args[7])
verified_count <- as.integer(args[8])
connection <- file(args[1], "rb")
read_columns <- function(column_count) matrix(readBin(connection, "double", n * column_count), n)
fit_glm <- function(X, y, ...) fastglmPure(X, y, family, method = 2, tol = tolerance, ...)

if (args[2] == "many") {
  datasets <- lapply(seq_len(member_count), function(i) {
    list(y = read_columns(1)[, 1], X = read_columns(p))
  })
  fit_member <- function(i) fit_glm(datasets[[i]]$X, datasets[[i]]$y)
} else if (args[2] == "bootstrap") {
  y <- read_columns(1)[, 1]
  X <- read_columns(p)
  jaxbin_weights <- read_columns(verified_count)  # So that these replicates can be verified.
  full_coef <- fit_glm(X, y)$coefficients
  fit_member <- function(i) {
    weights <- if (i <= verified_count) jaxbin_weights[, i] else tabulate(sample.int(n, n, TRUE), n)
    is_drawn <- weights > 0  # Faster than repeating rows, or than keeping rows of weight 0.
    fit_glm(X[is_drawn, ], y[is_drawn], weights = weights[is_drawn], start = full_coef)
  }
} else {
  y <- read_columns(1)[, 1]
  X <- cbind(read_columns(p - 1), 0)
  candidates <- read_columns(member_count)
  null_coef <- c(fit_glm(X[, -p], y)$coefficients, 0)
  fit_member <- function(i) {
    X[, p] <<- candidates[, i]
    fit_glm(X, y, start = null_coef)
  }
}

estimates <- matrix(0, 2 * p, member_count)
start <- Sys.time()
for (i in seq_len(member_count)) {
  result <- fit_member(i)
  estimates[, i] <- c(result$coefficients, result$se)
}
seconds <- as.numeric(Sys.time() - start, units = "secs")
cat(sprintf("%.17g", c(seconds, estimates[, seq_len(verified_count)])))
