"""The error that the data package raises for a user's mistake."""


class DataError(ValueError):
    """The data, or a request for it, is wrong. The message names the file or key, and the way out."""


def over_budget(messages: list[str], budget: int) -> DataError:
    listed = "".join(f"\n  {message}" for message in messages[-20:])
    return DataError(f"More unreadable images than DATA.MAX_BAD_IMAGES ({budget}):{listed}\ncheck-data lists them all.")
