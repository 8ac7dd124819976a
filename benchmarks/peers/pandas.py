"""pandas: descriptive statistics."""

from peers import TimedCall


def get_statistic_calls(case_name):
    return {"pandas": prepare_describe} if case_name == "describe" else {}


def prepare_describe(data):
    frame = data.numeric_frame
    return TimedCall(lambda: frame.describe().loc["50%"])
