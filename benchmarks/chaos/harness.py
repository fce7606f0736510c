"""A harness that asks its question three times in one conversation. The last reply is graded."""

import json
import os
import sys
from urllib.request import Request, urlopen

messages = []
for _ in range(3):
    messages.append({"role": "user", "content": sys.argv[1]})
    request = Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"model": "policy", "messages": messages}).encode(),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"},
    )
    with urlopen(request) as response:
        messages.append(json.load(response)["choices"][0]["message"])
