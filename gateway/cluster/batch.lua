-- Runs one gateway's batch of commands, atomically and at most once. The other scripts are pasted in at the mark.

local gateway, number, lease_s, prefix = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[5]
local time = redis.call("TIME")
local now_s = tonumber(ARGV[6]) or time[1] + time[2] / 1e6
local commands = {}

-- Redis requires that a script touch no key but those passed to it.
local declared = {}
for _, key in ipairs(KEYS) do declared[key:sub(#prefix + 1)] = key end
local function key_of(name) return declared[name] or error("undeclared key " .. name) end

local gateways = key_of("gateways") -- by when each one's leases expire

-- COMMANDS

local function forget(holder)
  release_leases_of(holder)
  redis.call("ZREM", gateways, holder)
end

local function dead_gateways() return redis.call("ZRANGEBYSCORE", gateways, "-inf", now_s) end

-- Only the store knows whose leases a batch will release, and so which keys that takes.
local function undeclared_for(batch)
  local holders, missing = {}, {}
  local function need(name)
    if not declared[name] then missing[#missing + 1] = name end
    return declared[name]
  end
  for _, command in ipairs(batch) do
    if command[1] == "join" or command[1] == "leave" then holders[gateway] = true end
    if command[1] == "renew" then
      for _, dead in ipairs(dead_gateways()) do holders[dead] = true end
    end
  end
  for holder in pairs(holders) do
    local held = need("held:" .. holder)
    for _, tenant in ipairs(held and redis.call("HKEYS", held) or {}) do need("tenant:" .. tenant) end
  end
  return missing
end

function commands.leave() forget(gateway) end

function commands.join()
  forget(gateway)
  redis.call("ZADD", gateways, now_s + lease_s, gateway)
end

function commands.renew()
  redis.call("ZADD", gateways, now_s + lease_s, gateway)
  for _, dead in ipairs(dead_gateways()) do forget(dead) end
  return redis.call("ZCARD", gateways)
end

-- A batch that timed out may arrive late, or be sent again.
local last_batch = key_of("batch:" .. gateway)
if number <= (tonumber(redis.call("GET", last_batch)) or 0) then return {} end

local batch = cjson.decode(ARGV[4])
if not redis.call("ZSCORE", gateways, gateway) then
  for _, command in ipairs(batch) do
    if command[1] == "join" then break end
    if command[1] ~= "charge" and command[1] ~= "post" then
      return redis.error_reply("ERR it has lost this gateway's leases")
    end
  end
end
local missing = undeclared_for(batch)
if #missing > 0 then return cjson.encode(missing) end -- nothing was done, so it can be sent again with these

redis.call("SET", last_batch, number, "EX", DAY_S)
local results = {}
for index, command in ipairs(batch) do results[index] = commands[command[1]](unpack(command, 2)) or 0 end
return results
