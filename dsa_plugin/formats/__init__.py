"""Cache layouts, each with its writer and reader. They are SGLang's, byte for byte."""
