"""Rows that only a user's reward scores: verl's, TRL's, a spreadsheet's and a Hugging Face data set's."""

import csv
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swe_events.errors import RunError
from swe_events.tasks.formats import read_tasks

MESSAGES = [{"role": "user", "content": "What is 2 + 2"}]
VERL = {"data_source": "sums", "prompt": MESSAGES, "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 0}}
CLEAN = 'prompt,answer\nWhat is 2 + 2,4\n"Say ""é"",\nplease",é\n'


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_tasks(path, need_tests=False)


@pytest.mark.parametrize(
    "row", [VERL, {"prompt": MESSAGES, "solution": "4"}, {"prompt": "What is 2 + 2"}, {"question": "What is 2 + 2"}]
)
def test_rows_load_as_they_are_even_if_repeated(tmp_path, row):
    pq.write_table(pa.Table.from_pylist([row, row]), tmp_path / "rows.parquet")
    first, second = read_tasks(tmp_path / "rows.parquet", need_tests=False)
    assert first.model_dump().items() >= row.items() and second.id == f"{first.id}-2"
    assert first.code_prefix() is None and first.prompt_text() == "What is 2 + 2"
    assert read(tmp_path / "rows.jsonl", json.dumps(row)) == [first]
    with pytest.raises(RunError, match="name a reward function of your own"):
        read_tasks(tmp_path / "rows.jsonl", need_tests=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.CSV", b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode()),
        ("a.csv", CLEAN.encode("utf-16")),
        ("a.csv", "\n" + CLEAN.replace(",4\n", ",4,,\n\n,\n")),
        ("a.csv", 'prompt;answer\nWhat is 2 + 2;4\n"Say ""é"",\nplease";é'),
        ("a.csv", 'prompt, answer\nWhat is 2 + 2, 4\n"Say ""é"",\nplease", "é"'),
        ("a.tsv", 'Prompt \tanswer\nWhat is 2 + 2\t4\n"Say ""é"",\nplease"\té'),
    ],
)
def test_csv_reads_the_same_however_it_was_saved(tmp_path, name, content):
    found = [(task.prompt, task.answer, task.format) for task in read(tmp_path / name, content)]
    assert found == [("What is 2 + 2", "4", "chat"), ('Say "é",\nplease', "é", "chat")]


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1), min_size=1, max_size=5))
def test_any_cell_comes_back(tmp_path_factory, cells):
    text = io.StringIO()
    csv.writer(text).writerows([("id", "prompt", "cell"), *((n, json.dumps(MESSAGES), c) for n, c in enumerate(cells))])
    tasks = read(tmp_path_factory.mktemp("csv") / "a.csv", text.getvalue())
    assert [task.cell for task in tasks] == cells and tasks[0].messages()[0].role == "user"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "One, two,3\n", "line 5: 3 cells under 2 columns"),
        ("Sums\n" + CLEAN, r"line 2: 2 cells under 1 columns \(Sums\); name the columns in the first"),
        (CLEAN + '"Open,3\n', "line 5: not valid CSV"),
        (CLEAN + ",3\n", r'line 5: no "prompt" field \(found: answer\)'),
        ("prompt,Prompt\na,b\n", 'two columns are called "Prompt"'),
        (CLEAN.encode("cp1252"), "line 3: not UTF-8"),
    ],
)
def test_bad_csv_line_is_named(tmp_path, content, message):
    with pytest.raises(RunError, match=message):
        read(tmp_path / "a.csv", content)


COMMIT = "a" * 40
FILES = {
    "train.jsonl": b'{"question": "1 + 1?", "answer": "2"}\n{"question": "1 + 2?", "answer": "3"}\n',
    "test.jsonl": b'{"question": "2 + 2?", "answer": "4"}\n',
}


class Hub(BaseHTTPRequestHandler):
    """The hub's routes for one data set, `someone/sums`."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        listing = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in FILES.items()]
        body = FILES.get(path.rpartition("/")[2]) if "/resolve/" in path else None
        if "/tree/" in path or "/paths-info/" in path:
            body = json.dumps(listing).encode() if path.rstrip("/").endswith(COMMIT) else None
        elif path.startswith("/api/datasets/someone/sums"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "someone/sums", "sha": COMMIT, "siblings": siblings}).encode()
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(404 if body is None else 200)
        headers = {"x-repo-commit": COMMIT, "etag": f'"{abs(hash(body))}"', "content-length": len(body or b"")}
        if body is None:
            headers["x-error-code"] = "EntryNotFound" if "someone/sums" in path else "RepoNotFound"
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET


LOAD = """
from swe_events.config import load_config
from swe_events.tasks.splits import load_tasks

for name in ("someone/sums", "someone/missing"):
    tasks = load_tasks(load_config(None, [f"tasks.file={name}", "tasks.reward=own:score"]).tasks)
    print([task.answer for task in tasks.train], [task.prompt for task in tasks.held_out])
"""


@pytest.mark.integration
def test_data_set_is_loaded_by_name_with_its_test_split_held_out(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub
        env["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
        result = subprocess.run([sys.executable, "-c", LOAD], env=env, cwd=tmp_path, capture_output=True, text=True)
        server.shutdown()
    assert result.stdout == "['2', '3'] ['2 + 2?']\n", result.stderr
    assert "someone/missing is no file, and cannot be loaded as a Hugging Face data set" in result.stderr
