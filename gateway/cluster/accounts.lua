-- Tenants' token buckets, daily counts and leases: the arithmetic of policies/quotas.py, which a test holds it to.
-- A limit of 0 is none. The theory of leases and outages is at the top of quotas.py.

local MINUTE_S, DAY_S, CLOCK_GRAIN_S, KEPT_FROM_LANE = 60, 86400, 1e-6, 0.5
local FIELDS = {
  "seen_s", "day", "today", "origin", "restated", "reserved", "running",
  "requests", "requests_limit", "requests_full_s", "tokens", "tokens_limit", "tokens_full_s",
  "reserved_whole", "reserved_picos",
}
local FREE = { 0, 0 } -- an amount of money, as in ledger.lua

local function day_of(seconds) return math.floor(seconds / DAY_S) end

local function refill(account, bucket, elapsed_s, limit)
  local before = account[bucket .. "_limit"]
  account[bucket] = math.max(0, account[bucket] - elapsed_s * before / MINUTE_S)
  if limit > 0 and limit ~= before then
    account[bucket .. "_limit"], account[bucket] = limit, math.min(account[bucket], limit)
  end
  if account[bucket] == 0 then account[bucket .. "_full_s"] = now_s end
end

-- The day that tokens are counted to, the clock's day at the last look, and how many unlisted tenants have usage.
local calendar

local function save_calendar()
  redis.call("HSET", key_of("calendar"), "day", calendar.day, "clock_day", calendar.clock_day, "unlisted", calendar.unlisted)
  redis.call("EXPIRE", key_of("calendar"), 2 * DAY_S)
end

local function begin_day(day)
  if day ~= calendar.day then calendar.day, calendar.unlisted = day, 0 end
end

-- `begun` is a day that the store is known to have begun, in case it has lost its calendar and its clock was set back.
local function today(begun)
  local clock_day = day_of(now_s)
  if not calendar then
    local stored = redis.call("HMGET", key_of("calendar"), "day", "clock_day", "unlisted")
    calendar = { day = tonumber(stored[1]), clock_day = tonumber(stored[2]) or -1, unlisted = tonumber(stored[3]) }
  end
  if clock_day ~= calendar.clock_day or (begun == clock_day + 1 and begun > calendar.day) then
    if clock_day > calendar.clock_day then begin_day(clock_day) end
    if begun == clock_day + 1 then begin_day(math.max(begun, calendar.day)) end
    calendar.clock_day = clock_day
    save_calendar()
  end
  return calendar.day
end

local function save(account)
  local key, entries = key_of("tenant:" .. account.tenant), {}
  for index, field in ipairs(FIELDS) do entries[2 * index - 1], entries[2 * index] = field, account[field] end
  redis.call("HSET", key, unpack(entries))
  local lasts = account.today > 0 or account.running > 0 or account.reserved > 0
  redis.call("EXPIRE", key, lasts and 2 * DAY_S or 2 * MINUTE_S)
end

local function add_to_day(account, tokens)
  if account.is_unlisted and account.today == 0 and tokens > 0 then
    calendar.unlisted = calendar.unlisted + 1
    save_calendar()
  end
  account.today = account.today + tokens
end

-- A gateway last saw `tokens` in the account whose origin was `origin`. If that is this one, the store may have been
-- rolled back. If not, that one was lost, and this one holds only later usage and what others have `restated` of it.
local function restate(account, tokens, origin)
  local lost = tokens - (origin == account.origin and account.today or account.restated)
  if lost > 0 then
    if origin ~= account.origin then account.restated = tokens end
    add_to_day(account, lost)
    save(account)
  end
end

-- `who` is a tenant, whether it is unlisted, and a list of the day, tokens and origin that the gateway last saw.
local function load(who, requests_limit, tokens_limit)
  local tenant, is_unlisted, seen = unpack(who)
  local seen_day, seen_tokens, seen_origin = unpack(seen or {})
  local account = { tenant = tenant, is_unlisted = is_unlisted }
  local stored = redis.call("HMGET", key_of("tenant:" .. tenant), unpack(FIELDS))
  for index, field in ipairs(FIELDS) do account[field] = tonumber(stored[index]) or 0 end
  if not stored[1] then account.origin = time[1] * 1e6 + time[2] end
  local elapsed_s = math.max(0, now_s - account.seen_s)
  refill(account, "requests", elapsed_s, requests_limit or 0)
  refill(account, "tokens", elapsed_s, tokens_limit or 0)
  local stored_day = math.max(account.day, day_of(account.seen_s)) -- not every release writes `day`
  account.day, account.seen_s = today(math.max(stored_day, seen_day or 0)), now_s
  if account.day ~= stored_day then account.today, account.restated = 0, 0 end
  if account.day == seen_day then restate(account, seen_tokens, seen_origin) end
  return account
end

-- A part is requests running, tokens reserved and an amount reserved. Not every release writes the amount.
local function part_in(text)
  local part = cjson.decode(text)
  return { part[1], part[2], part[3] or 0, part[4] or 0 }
end

local function count_in(account, part, sign)
  local sum = plus({ account.running, account.reserved, account.reserved_whole, account.reserved_picos }, part, sign)
  account.running, account.reserved = math.max(0, sum[1]), math.max(0, sum[2])
  account.reserved_whole, account.reserved_picos = unpack(sum[3] < 0 and FREE or { sum[3], sum[4] })
end

-- Each gateway's part of the totals is noted beside them, so that it can be taken out when the gateway dies.
local function hold(account, part, sign)
  count_in(account, part, sign)
  local key = key_of("held:" .. gateway)
  local held = plus(part_in(redis.call("HGET", key, account.tenant) or "[0,0]"), part, sign)
  if held[1] > 0 or held[2] > 0 then
    redis.call("HSET", key, account.tenant, cjson.encode(held))
  else
    redis.call("HDEL", key, account.tenant)
  end
end

local function release_leases_of(holder)
  local key = key_of("held:" .. holder)
  local entries = redis.call("HGETALL", key)
  for index = 1, #entries, 2 do
    local account = load({ entries[index] })
    count_in(account, part_in(entries[index + 1]), -1)
    save(account)
  end
  redis.call("DEL", key)
end

local function has_room(spent, amount, limit, in_lane)
  if in_lane and amount <= limit then amount = math.min(amount + KEPT_FROM_LANE * limit, limit) end
  return limit == 0 or (spent + amount - limit) * MINUTE_S / limit <= CLOCK_GRAIN_S
end

local function can_afford(account, ledger, limit, cost)
  local month = totals_in(ledger.month)
  local taken = plus(plus({ month[5], month[6] }, { account.reserved_whole, account.reserved_picos }), cost)
  return cost[1] + cost[2] == 0 or plus(limit, taken, -1)[1] >= 0
end

local function snapshot(taken, account, ledger)
  return string.format(
    "%d %.17g %d %.17g %d %.17g %.17g %.17g %.17g %d %d %d;%s", taken and 1 or 0, now_s, account.day, account.origin,
    calendar.unlisted, account.requests, account.tokens, account.today, account.reserved, account.running,
    account.reserved_whole, account.reserved_picos, ledger and statement(ledger) or ""
  )
end

-- `spend` comes only for a tenant with a spend limit. It has the `limit`, the request's `cost`, and which `ledger`.
function commands.look(who, requests_limit, tokens_limit, spend)
  return snapshot(false, load(who, requests_limit, tokens_limit), spend and load_ledger(spend.ledger))
end

function commands.reserve(who, requests_limit, tokens_limit, day_limit, running_limit, most_unlisted, tokens, in_lane, spend)
  local account, ledger = load(who, requests_limit, tokens_limit), spend and load_ledger(spend.ledger)
  if account.is_unlisted and (day_limit > 0 or spend) and account.today == 0 and calendar.unlisted >= most_unlisted then
    return snapshot(false, account, ledger)
  end
  local fits = has_room(account.requests, 1, requests_limit, in_lane)
    and has_room(account.tokens, tokens, tokens_limit, in_lane)
    and (day_limit == 0 or account.today + account.reserved + tokens <= day_limit)
    and (in_lane or running_limit == 0 or account.running < running_limit)
    and (not spend or can_afford(account, ledger, spend.limit, spend.cost))
  if fits then
    if requests_limit > 0 then account.requests = account.requests + 1 end
    if tokens_limit > 0 then account.tokens = account.tokens + tokens end
    hold(account, { in_lane and 0 or 1, tokens, unpack(spend and spend.cost or FREE) })
  end
  save(account)
  return snapshot(fits, account, ledger)
end

function commands.settle(who, reserved, charged, taken_s, requests, tokens, in_lane, cost)
  local account = load(who)
  hold(account, { in_lane and 0 or 1, reserved, unpack(cost) }, -1)
  add_to_day(account, charged)
  for bucket, difference in pairs({ requests = requests, tokens = tokens }) do
    -- Once the bucket has refilled, a refund would return the same tokens a second time.
    if difference > 0 or account[bucket .. "_full_s"] <= taken_s then
      account[bucket] = math.max(0, account[bucket] + difference)
    end
  end
  save(account)
  return snapshot(false, account)
end

function commands.hold(who, running, reserved, cost)
  local account = load(who)
  hold(account, { running, reserved, unpack(cost) })
  save(account)
end

-- Only what belongs to a day that is over is dropped. A gateway's calendar may be ahead of the store's, or behind it.
-- `most_unlisted` comes with the charge of a waived lease, which no `reserve` has held to that limit.
function commands.charge(who, day, tokens, most_unlisted)
  local account = load(who)
  local is_one_too_many = most_unlisted and account.is_unlisted and account.today == 0 and calendar.unlisted >= most_unlisted
  if day >= math.min(account.day, day_of(now_s)) and not is_one_too_many then
    add_to_day(account, tokens)
    save(account)
  end
  return snapshot(false, account)
end
