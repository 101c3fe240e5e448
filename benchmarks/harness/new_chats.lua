-- For wrk: chats whose prompts are all new. Each is a number, and then a stretch of prose from a random place.
-- Its arguments are a file of prose that needs no escaping in JSON, the bytes of a prompt, a seed and `stream`.

function init(args)
  prose, bytes = io.open(args[1]):read("*a"), tonumber(args[2])
  math.randomseed(tonumber(args[3]))
  wrk.headers["Content-Type"] = "application/json"
  head = wrk.format("POST"):sub(1, -3) .. "Content-Length: "
  opening = '{"model":"instant","max_tokens":100,"stream":' .. args[4] .. ',"messages":[{"role":"user","content":"'
end

-- The text is copied only twice, since wrk shares the cores with the servers.
function request()
  local from = prose:find(" ", math.random(#prose - 2 * bytes), true)
  local number, text = math.random(1e9) .. ".", prose:sub(from, prose:find(" ", from + bytes, true))
  return head .. (#opening + #number + #text + 4) .. "\r\n\r\n" .. opening .. number .. text .. '"}]}'
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status
  print(summary.requests, failed, summary.duration / 1e6, latency:percentile(50) / 1e3)
end
