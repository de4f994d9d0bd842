"""Records of rollouts, as a harness posts them."""

HOSTILE = '=HYPERLINK("x") <img src=x onerror="alert(1)"><b id=injected> \x1b[2J\x1b]0;title\x07 \u202e'


def scored(key, reward, task="task", **more):
    return {"id": key, "task": task, "reward": reward, **more}


def failed(key, owner="platform", task="task", message="The node was lost.", **more):
    return {"id": key, "task": task, "failure": {"owner": owner, "message": message}, **more}


def post(client, *rollouts, run="r", **about_run):
    """`client` is Django's."""
    answer = client.post(f"/runs/{run}/rollouts", {"rollouts": rollouts, **about_run}, "application/json")
    assert answer.status_code == 200, answer.content
    return answer.json()
