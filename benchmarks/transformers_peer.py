"""The transformers side of cpu_inference.py. For each JSON line of prompts and a token count, prints its seconds."""

import json
import sys
import time

import torch
import transformers

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
print(json.dumps(f"transformers {transformers.__version__}, torch {torch.__version__}"), flush=True)
for line in sys.stdin:
    prompts, tokens = json.loads(line)
    ids = torch.tensor(prompts)
    start = time.perf_counter()
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False
    )
    print(time.perf_counter() - start, flush=True)
