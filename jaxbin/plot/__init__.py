"""Plot models and results with matplotlib.

Every function accepts `ax=` and returns the axes that it drew on. A function with a `fits`
parameter compares a list of models or a dict from names to models. The plots of one model are also
methods of `fit.plot`.
"""

from jaxbin.plot.batch_results import scan
from jaxbin.plot.curves import probability
from jaxbin.plot.diagnostics import calibration, residuals, roc
from jaxbin.plot.estimates import coefficients, effects
from jaxbin.plot.link_functions import latent, links

__all__ = [
    "calibration",
    "coefficients",
    "effects",
    "latent",
    "links",
    "probability",
    "residuals",
    "roc",
    "scan",
]
