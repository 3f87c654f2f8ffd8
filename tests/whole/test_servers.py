"""Servers that run their requests in threads."""

from helpers import python


def test_a_def_endpoint_answers_after_a_seed():
    code = """
        import faulthandler, torch
        from fastapi import FastAPI
        from fastapi.testclient import TestClient

        faulthandler.dump_traceback_later(60, exit=True)
        app = FastAPI()
        app.get("/")(lambda: 3)
        torch.manual_seed(0)
        print([TestClient(app).get("/").json() for _ in range(2)])
    """
    assert python(code).stdout == "[3, 3]\n"
