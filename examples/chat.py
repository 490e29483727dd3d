"""Chats with a GGUF file, whose weights stay packed. Needs floatx[torch].

floatx convert HuggingFaceTB/SmolLM2-135M-Instruct small.gguf --to q8_0
python examples/chat.py small.gguf
"""

import sys

from transformers import TextStreamer

import floatx.torch as fxt


def main(path: str) -> None:
    model, tokenizer = fxt.load_model(path, activations="int8"), fxt.load_tokenizer(path)
    streamer, chat = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), []
    print("> ", end="", flush=True)
    for line in sys.stdin:
        chat.append({"role": "user", "content": line.strip()})
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**ids, max_new_tokens=256, streamer=streamer)
        answer = tokenizer.decode(tokens[0, ids.input_ids.shape[1] :], skip_special_tokens=True)
        chat.append({"role": "assistant", "content": answer})
        print("> ", end="", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
