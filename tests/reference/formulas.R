# Draws data and formulas, and records glm's model for each: Rscript formulas.R
library(jsonlite)
library(splines)
set.seed(20270108)

row_count <- 600
add_gaps <- function(values, share) replace(values, runif(row_count) < share, NA)
data <- data.frame(
  x = round(rnorm(row_count), 3),
  z = add_gaps(round(rnorm(row_count), 3), 0.06),
  age = add_gaps(sample(18:80, row_count, TRUE), 0.05),
  income = round(pmax(rlnorm(row_count) - 0.6, 0), 2),
  p = runif(row_count) < 0.45,
  q = add_gaps(runif(row_count) < 0.5, 0.06),
  g = sample(c("a", "b", "c"), row_count, TRUE),
  home.region = add_gaps(sample(c("east", "west"), row_count, TRUE), 0.05),
  site = add_gaps(sample(1:3, row_count, TRUE), 0.03),
  m = sample(2:6, row_count, TRUE)
)
probability <- plogis(0.5 * data$x + 0.4 * data$p - 0.3 * (data$g == "b"))
data$y <- add_gaps(rbinom(row_count, 1, probability), 0.02)
data$k <- rbinom(row_count, data$m, probability)
write.csv(data, "formulas.csv", row.names = FALSE, quote = FALSE)

columns <- c("x", "z", "age", "income", "p", "q", "g", "home.region")
transforms <- c(
  "log(age)", "log(age, 2)", "sqrt(income)", "log1p(income)", "abs(z)", "exp(-z^2)", "I(x^2)",
  "I(x^2 + z)", "I(age^-1)", "I(p + q)", "I(p - q)", "I(p * q)", "I(2 * q + x)", "I(p & q)",
  "I(p | q)", "I(!q)", "I(!is.na(z) & q)", "I(z > 0)", "I((z > 0) | q)", "I((age > 40) & (x < 1))",
  "I((z > 0) + (age > 50))", "I(home.region == 'east')", "I(g != 'a')", "I(g %in% c('a', 'c'))",
  "I(site %in% c(1, 3))", "is.na(z)", "is.na(home.region)", "ifelse(is.na(z), 0, z)",
  "ifelse(q, x, 0)", "ifelse(p, z, 1)", "ifelse(age > 50, 'old', 'young')", "ifelse(x > 2, NA, x)",
  "pmin(age, 60)", "pmax(z, x, 0)", "pmax(z, x, na.rm = TRUE)", "as.numeric(q)", "round(z)",
  "floor(age / 10)", "factor(site)", "as.factor(site)", "factor(q)", "factor(site, levels = c(3, 1))",
  "factor(g, labels = c('u', 'v', 'w'))", "relevel(factor(g), ref = 'c')",
  "relevel(factor(site), '2')", "cut(age, 3)", "cut(z, c(-Inf, -0.5, 0.5, Inf))",
  "cut(age, c(18, 40, 80))", "cut(age, c(18, 50, 80), include.lowest = TRUE, right = FALSE)",
  "cut(x, quantile(x, c(0, 0.5, 1)), include.lowest = TRUE)", "scale(z)", "I(z - mean(z, na.rm = TRUE))",
  "I(age > median(age, na.rm = TRUE))", "poly(x, 2)", "poly(z, 2, raw = TRUE)", "ns(z, 2)",
  "ns(age, df = 3)", "ns(income, df = 4)", "ns(x, knots = c(-1, 1), Boundary.knots = c(-2, 2))",
  "bs(z, df = 4)", "bs(age, knots = c(50), degree = 1)", "bs(income, df = 4, degree = 1)"
)
patterns <- c(
  "A", "A + B", "A + B + C", "A * B", "A:B", "A + A:B", "A / B", "A + B %in% A", "B %in% A",
  "(A + B)^2", "A * B + C", "A:B + C", "A:B + A:C", "A:B + B:C + B", "(A + B):C", "(A + B) / C",
  "A * B - A", "A + C * B %in% A", "A * (B + C)"
)
draw_formula <- function() {
  factors <- sample(c(sample(columns, 3), sample(transforms, 4)), 3)
  right_side <- chartr("ABC", "\001\002\003", sample(patterns, 1))
  for (index in 1:3) right_side <- gsub(intToUtf8(index), factors[index], right_side, fixed = TRUE)
  outcome <- sample(c("y", "cbind(k, m - k)", "I(k > 1)", "k >= 2"), 1, prob = c(7, 2, 1, 1))
  intercept <- sample(c("", "0 + "), 1, prob = c(5, 1))
  offset <- sample(c("", " + offset(log(m))", " + offset(z / 2)"), 1, prob = c(10, 1, 1))
  paste0(outcome, " ~ ", intercept, right_side, offset)
}
describe_model <- function(text) {
  control <- glm.control(epsilon = 1e-11, maxit = 200)
  fit <- suppressWarnings(glm(as.formula(text), binomial, data, control = control))
  # The rank that glm reports depends on its tolerance, so it is taken from the design itself.
  design <- model.matrix(fit)
  rank <- qr(design, tol = 1e-9)$rank
  if (rank > 24 || rank != fit$rank || !fit$converged) return(NULL)
  if (max(abs(fit$linear.predictors)) > 25) return(NULL)  # glm only approaches such a limit.
  list(formula = text, rank = rank, nobs = nobs(fit), loglik = as.numeric(logLik(fit)))
}
models <- lapply(paste("y ~", transforms), describe_model)
while (length(models <- Filter(Negate(is.null), models)) < 460) {
  models[[length(models) + 1]] <- tryCatch(describe_model(draw_formula()), error = function(e) NULL)
}

# Coefficients and predictions beyond the range of the data, which depend on the basis itself.
new_rows <- data.frame(x = c(-5, 0.1, 4), age = c(5, 45, 99), income = c(0, 2, 40), g = c("a", "b", "c"))
bases <- lapply(c(
  "ns(age, df = 4)", "ns(income, df = 4)", "ns(x, knots = 0, Boundary.knots = c(-1, 2))",
  "bs(age, df = 5)", "bs(income, df = 7)", "poly(x, 3)", "relevel(factor(g), 'b')",
  "relevel(factor(g), 3)", "cut(age, c(0, 30, 60, 100))"
), function(term) {
  fit <- suppressWarnings(glm(as.formula(paste("y ~", term)), binomial, data, epsilon = 1e-12))
  predictor <- suppressWarnings(predict(fit, new_rows))
  list(term = term, coef = unname(coef(fit)), predictor = unname(predictor))
})
result <- list(models = models, new_rows = as.list(new_rows), bases = bases)
text <- toJSON(result, auto_unbox = TRUE, digits = 12)
writeLines(gsub("},{", "},\n{", text, fixed = TRUE), "formulas.json")
