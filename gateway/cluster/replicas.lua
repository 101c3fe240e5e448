-- The load that each gateway has put on each replica, and the tokens that each has started for each tenant.

local SERVED_KEPT = 2000

-- A load is: prefill tokens left, sequences, context tokens, blocks, and all the prompt tokens ever sent.
local function others_on(key)
  local sum, entries = { 0, 0, 0, 0, 0 }, redis.call("HGETALL", key)
  for index = 1, #entries, 2 do
    if entries[index] ~= gateway then
      if redis.call("ZSCORE", gateways, entries[index]) then
        for part, amount in ipairs(cjson.decode(entries[index + 1])) do sum[part] = sum[part] + amount end
      else
        redis.call("HDEL", key, entries[index])
      end
    end
  end
  return sum
end

-- Records the gateway's load, unless the others have sent more than `most_sent` tokens: then it chose on old news.
function commands.load(replica, own, most_sent)
  local key = prefix .. "replica:" .. replica
  local others = others_on(key)
  local is_current = not most_sent or others[5] <= most_sent
  if is_current then
    redis.call("HSET", key, gateway, cjson.encode(own))
    redis.call("EXPIRE", key, 2 * MINUTE_S)
  end
  return { is_current and 1 or 0, others }
end

-- Publishes `own`, and returns the newest id with what the others have published since the id `after`.
function commands.served(after, own)
  local key, news = prefix .. "served", {}
  local entries = after == "" and redis.call("XREVRANGE", key, "+", "-", "COUNT", 1)
    or redis.call("XRANGE", key, "(" .. after, "+")
  for _, entry in ipairs(entries) do
    if after ~= "" and entry[2][1] ~= gateway then news[#news + 1] = entry[2][2] end
  end
  if own ~= "" then
    redis.call("XADD", key, "MAXLEN", "~", SERVED_KEPT, "*", gateway, own)
    redis.call("EXPIRE", key, 2 * MINUTE_S)
  end
  return { #entries > 0 and entries[#entries][1] or after ~= "" and after or "0-0", news }
end
