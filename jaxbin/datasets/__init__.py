"""Example data sets distributed with jaxbin."""

from importlib.resources import files

import pandas as pd


def beetles() -> pd.DataFrame:
    """Load Bliss's data on the mortality of flour beetles at eight doses of carbon disulphide.

    The source is C. I. Bliss (1935), "The calculation of the dosage-mortality curve", Annals of
    Applied Biology 22, 134-167.

    Returns:
        One row per dose, with `log_dose` (the base-10 logarithm of the concentration in mg/l) and
            the numbers of beetles `exposed` and `killed`.
    """
    with files(__name__).joinpath("beetles.csv").open() as file:
        return pd.read_csv(file)
