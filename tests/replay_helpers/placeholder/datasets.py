"""SGLang's benchmark client imports this large package, for data sets that a replay never loads."""

load_dataset = None
