# Print the median seconds of the contrasts, and their standard errors. The argument is a CSV file.
library(marginaleffects)
data <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE)
fit <- glm(y ~ x + z + w + a * region, binomial, data, control = glm.control(epsilon = 1e-12))
seconds <- numeric(5)
for (i in 1:5) seconds[i] <- system.time(table <- avg_comparisons(fit, variables = "a", by = "region", hypothesis = ~pairwise))[[3]]
cat(sprintf("%.17g", c(median(seconds), table$std.error)))
