-- A 2 KB retain to a new document each time.
local prefix, number = tostring(os.time()), 0
local content = string.rep("lorem ipsum ", 170)

function request()
  number = number + 1
  local body = '{"async":true,"items":[{"document_id":"' .. prefix .. "-" .. number .. '","content":"' .. content .. '"}]}'
  return wrk.format("POST", nil, { ["Content-Type"] = "application/json" }, body)
end
