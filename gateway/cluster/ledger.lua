-- Each tenant's charges, in one hash for each month. The theory is at the top of ledger.py.
-- A double holds 15 digits, so an amount of money is two numbers: whole units, and picos. Totals are a list of requests,
-- prompt tokens, cached tokens, generated tokens, and such an amount.

local PICOS, LEDGER_LASTS_S = 1e12, 35 * 86400
local NO_TOTALS = "0 0 0 0 0 0"

-- Of two lists that end in an amount. A `sign` of -1 subtracts.
local function plus(a, b, sign)
  local sum, last = {}, #a
  for index = 1, last do sum[index] = a[index] + (sign or 1) * b[index] end
  local carry = math.floor(sum[last] / PICOS)
  sum[last - 1], sum[last] = sum[last - 1] + carry, sum[last] - carry * PICOS
  return sum
end

local function totals_in(text)
  local totals = {}
  for number in (text or NO_TOTALS):gmatch("%d+") do totals[#totals + 1] = tonumber(number) end
  return totals
end

local function text_of(totals) return string.format("%d %d %d %d %d %d", unpack(totals)) end

local function add_to_ledger(ledger, field, totals)
  local text = text_of(plus(totals_in(redis.call("HGET", ledger.key, field)), totals))
  ledger.origin = ledger.origin or string.format("%d", time[1] * 1e6 + time[2])
  redis.call("HSET", ledger.key, field, text, "origin", ledger.origin)
  return text
end

-- As `restate` in accounts.lua does for the day's tokens. Of two sightings, the one with more requests is the later.
local function restate_totals(ledger, field, seen, origin)
  local is_lost = origin ~= ledger.origin
  local known = redis.call("HGET", ledger.key, is_lost and "restated:" .. field or field)
  if tonumber(seen:match("%d+")) > tonumber((known or NO_TOTALS):match("%d+")) then
    add_to_ledger(ledger, field, plus(totals_in(seen), totals_in(known), -1))
    if is_lost then redis.call("HSET", ledger.key, "restated:" .. field, seen) end
    redis.call("EXPIRE", ledger.key, LEDGER_LASTS_S)
  end
end

-- `which` is a ledger's name, a date in its month, and the last `statement` of it that the gateway saw, or false.
local function load_ledger(which)
  local name, date, seen = unpack(which)
  local ledger = { key = key_of("ledger:" .. name), date = date }
  ledger.origin = redis.call("HGET", ledger.key, "origin")
  if seen then
    local origin, seen_date, of_day, of_month = seen:match("(.*),(.*),(.*),(.*)")
    restate_totals(ledger, seen_date, of_day, origin)
    restate_totals(ledger, "month", of_month, origin)
  end
  ledger.day, ledger.month = unpack(redis.call("HMGET", ledger.key, date, "month"))
  return ledger
end

local function statement(ledger)
  return table.concat({ ledger.origin or "0", ledger.date, ledger.day or NO_TOTALS, ledger.month or NO_TOTALS }, ",")
end

function commands.statement(which) return statement(load_ledger(which)) end

-- `most_unlisted` is false for a listed tenant. Past that many, only charges that a quota depends on begin a new day.
function commands.post(which, totals, most_unlisted, is_needed)
  local ledger = load_ledger(which)
  if most_unlisted and not ledger.day then
    local counter = key_of("ledgers:" .. ledger.date)
    local count = redis.call("INCR", counter)
    if count == 1 then redis.call("EXPIRE", counter, 2 * 86400) end
    if count > most_unlisted and not is_needed then return statement(ledger) end
  end
  totals = totals_in(totals)
  ledger.day, ledger.month = add_to_ledger(ledger, ledger.date, totals), add_to_ledger(ledger, "month", totals)
  redis.call("EXPIRE", ledger.key, LEDGER_LASTS_S)
  return statement(ledger)
end
