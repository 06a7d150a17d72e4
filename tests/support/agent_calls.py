"""Source code for an agent that calls the model with no library, and so starts quickly."""

ASK = """\
import json, os, urllib.request

def ask(text=""):
    body = {"model": os.environ["OPENAI_MODEL"], "messages": [{"role": "user", "content": str(text)}]}
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]
"""
