def headlines() -> dict[str, str]:
    return {}
