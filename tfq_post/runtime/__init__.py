"""Everything that runs a model: the only users of the LiteRT and tflite-micro interpreters."""
