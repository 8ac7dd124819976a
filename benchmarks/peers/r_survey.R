# Print the median seconds of svyglm, and its standard errors. The argument is a CSV file.
suppressMessages(library(survey))
data <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE)
design <- svrepdesign(data = data, repweights = "^r[0-9]+", weights = ~weight, type = "ACS", mse = TRUE)
seconds <- numeric(3)
for (i in 1:3) seconds[i] <- system.time(fit <- svyglm(y ~ x + z + w + a + region, design, family = quasibinomial()))[[3]]
cat(sprintf("%.17g", c(median(seconds), SE(fit))))
