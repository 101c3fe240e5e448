-- Runs one gateway's batch of commands, atomically and at most once. The other scripts are pasted in at the mark.

local prefix, gateway, number, lease_s = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local gateways = prefix .. "gateways" -- by when each one's leases expire
local time = redis.call("TIME")
local now_s = tonumber(ARGV[5]) or time[1] + time[2] / 1e6
local commands = {}

-- COMMANDS

local function forget(holder)
  release_leases_of(holder)
  redis.call("ZREM", gateways, holder)
end

function commands.leave() forget(gateway) end

function commands.join()
  forget(gateway)
  redis.call("ZADD", gateways, now_s + lease_s, gateway)
end

function commands.renew()
  redis.call("ZADD", gateways, now_s + lease_s, gateway)
  for _, dead in ipairs(redis.call("ZRANGEBYSCORE", gateways, "-inf", now_s)) do forget(dead) end
  return redis.call("ZCARD", gateways)
end

-- A batch that timed out may arrive late, or be sent again.
local last_batch = prefix .. "batch:" .. gateway
if number <= (tonumber(redis.call("GET", last_batch)) or 0) then return {} end

local batch = cjson.decode(ARGV[4])
if not redis.call("ZSCORE", gateways, gateway) then
  for _, command in ipairs(batch) do
    if command[1] == "join" then break end
    if command[1] ~= "charge" then return redis.error_reply("ERR it has lost this gateway's leases") end
  end
end
redis.call("SET", last_batch, number, "EX", DAY_S)
local results = {}
for index, command in ipairs(batch) do results[index] = commands[command[1]](unpack(command, 2)) or 0 end
return results
