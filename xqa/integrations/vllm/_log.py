from vllm.logger import init_logger

log = init_logger("vllm.xqa")  # vLLM configures only the loggers under its own name
