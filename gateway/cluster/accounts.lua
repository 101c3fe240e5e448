-- Tenants' quotas: the arithmetic of policies/quotas.py, which a test holds it to. A limit of 0 is none.

local MINUTE_S, DAY_S, CLOCK_GRAIN_S, KEPT_FROM_LANE = 60, 86400, 1e-6, 0.5
local FIELDS = {
  "seen_s", "today", "reserved", "running",
  "requests", "requests_limit", "requests_full_s", "tokens", "tokens_limit", "tokens_full_s",
}

local function day_of(seconds) return math.floor(seconds / DAY_S) end

local function refill(account, bucket, elapsed_s, limit)
  local before = account[bucket .. "_limit"]
  account[bucket] = math.max(0, account[bucket] - elapsed_s * before / MINUTE_S)
  if limit > 0 and limit ~= before then
    account[bucket .. "_limit"], account[bucket] = limit, math.min(account[bucket], limit)
  end
  if account[bucket] == 0 then account[bucket .. "_full_s"] = now_s end
end

local function load(tenant, requests_limit, tokens_limit)
  local account, stored = {}, redis.call("HMGET", prefix .. "tenant:" .. tenant, unpack(FIELDS))
  for index, field in ipairs(FIELDS) do account[field] = tonumber(stored[index]) or 0 end
  local elapsed_s = math.max(0, now_s - account.seen_s)
  refill(account, "requests", elapsed_s, requests_limit or 0)
  refill(account, "tokens", elapsed_s, tokens_limit or 0)
  if day_of(now_s) > day_of(account.seen_s) then account.today = 0 end
  account.seen_s = now_s
  return account
end

local function save(tenant, account)
  local key, entries = prefix .. "tenant:" .. tenant, {}
  for index, field in ipairs(FIELDS) do entries[2 * index - 1], entries[2 * index] = field, account[field] end
  redis.call("HSET", key, unpack(entries))
  local lasts = account.today > 0 or account.running > 0 or account.reserved > 0
  redis.call("EXPIRE", key, lasts and 2 * DAY_S or 2 * MINUTE_S)
end

-- Each gateway's part of the totals is noted beside them, so that it can be taken out when the gateway dies.
local function hold(tenant, account, running, reserved)
  account.running, account.reserved = math.max(0, account.running + running), math.max(0, account.reserved + reserved)
  local key = prefix .. "held:" .. gateway
  local held = cjson.decode(redis.call("HGET", key, tenant) or "[0,0]")
  if held[1] + running > 0 or held[2] + reserved > 0 then
    redis.call("HSET", key, tenant, cjson.encode({ held[1] + running, held[2] + reserved }))
  else
    redis.call("HDEL", key, tenant)
  end
end

local function release_leases_of(holder)
  local entries = redis.call("HGETALL", prefix .. "held:" .. holder)
  for index = 1, #entries, 2 do
    local account, held = load(entries[index]), cjson.decode(entries[index + 1])
    account.running, account.reserved = math.max(0, account.running - held[1]), math.max(0, account.reserved - held[2])
    save(entries[index], account)
  end
  redis.call("DEL", prefix .. "held:" .. holder)
end

local function has_room(spent, amount, limit, in_lane)
  if in_lane and amount <= limit then amount = math.min(amount + KEPT_FROM_LANE * limit, limit) end
  return limit == 0 or (spent + amount - limit) * MINUTE_S / limit <= CLOCK_GRAIN_S
end

local function shown(taken, account)
  local figures = { taken and 1 or 0, now_s, account.requests, account.tokens, account.today, account.reserved, account.running }
  for index, figure in ipairs(figures) do figures[index] = string.format("%.17g", figure) end
  return figures
end

function commands.look(tenant, requests_limit, tokens_limit)
  return shown(false, load(tenant, requests_limit, tokens_limit))
end

function commands.reserve(tenant, requests_limit, tokens_limit, day_limit, running_limit, tokens, in_lane)
  local account = load(tenant, requests_limit, tokens_limit)
  local fits = has_room(account.requests, 1, requests_limit, in_lane)
    and has_room(account.tokens, tokens, tokens_limit, in_lane)
    and (day_limit == 0 or account.today + account.reserved + tokens <= day_limit)
    and (in_lane or running_limit == 0 or account.running < running_limit)
  if fits then
    if requests_limit > 0 then account.requests = account.requests + 1 end
    if tokens_limit > 0 then account.tokens = account.tokens + tokens end
    hold(tenant, account, in_lane and 0 or 1, tokens)
  end
  save(tenant, account)
  return shown(fits, account)
end

function commands.settle(tenant, reserved, charged, taken_s, requests, tokens, in_lane)
  local account = load(tenant)
  hold(tenant, account, in_lane and 0 or -1, -reserved)
  account.today = account.today + charged
  for bucket, difference in pairs({ requests = requests, tokens = tokens }) do
    -- Once the bucket has refilled, a refund would return the same tokens a second time.
    if difference > 0 or account[bucket .. "_full_s"] <= taken_s then
      account[bucket] = math.max(0, account[bucket] + difference)
    end
  end
  save(tenant, account)
end

function commands.hold(tenant, running, reserved)
  local account = load(tenant)
  hold(tenant, account, running, reserved)
  save(tenant, account)
end

function commands.charge(tenant, day, tokens)
  if day == day_of(now_s) then
    local account = load(tenant)
    account.today = account.today + tokens
    save(tenant, account)
  end
end
