"""Files and folders as they are stored: safetensors, GGUF, configs, importance matrices."""
