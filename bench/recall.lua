wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = '{"query": "when is the budget review"}'
