# SPAtest's p-values for rare candidates. Usage: Rscript saddlepoint.R saddlepoint.csv
# Each candidate is carried by the first `events` rows with an event and the first `others` without.
library(SPAtest)
index <- 1:4000
x <- qnorm((index * (sqrt(5) - 1) / 2) %% 1)
y <- as.numeric((index * sqrt(2)) %% 1 < plogis(-4 + x / 2))
cases <- data.frame(events = c(2, 3, 3, 5, 8, 20), others = c(3, 7, 47, 45, 92, 380))
genotypes <- t(mapply(
  function(events, others) as.numeric(index %in% c(which(y == 1)[1:events], which(y == 0)[1:others])),
  cases$events, cases$others))
result <- ScoreTest_SPA(genotypes, y, cbind(x), method = "fastSPA", minmac = 1)
write.csv(cbind(cases, p_value = result$p.value, normal_p_value = result$p.value.NA),
  commandArgs(TRUE)[1], row.names = FALSE)
