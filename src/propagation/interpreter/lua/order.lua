-- Gives `pairs` and `next` the order of Karmada's interpreter: list indexes ascending, then keys as they were inserted.
-- The keys of an input object come before inserted ones, sorted. Returns `track`.
local script_metatable, list_metatable, map_metatable = ...
local error, raw_next, rawset, setmetatable, sort, tostring, type =
  error, next, rawset, setmetatable, table.sort, tostring, type

local sequences = setmetatable({}, { __mode = "k" }) -- table -> key -> insertion number
local traversals = setmetatable({}, { __mode = "k" }) -- table -> its keys in order, for `next`
local insertion_count = 0
local NO_KEYS = {}

local function is_index(key)
  return type(key) == "number" and key >= 1 and key % 1 == 0
end

-- A key that is removed and inserted again keeps its first position.
local function record_key(t, key)
  local sequence = sequences[t] or {}
  insertion_count = insertion_count + 1
  sequences[t], sequence[key] = sequence, sequence[key] or insertion_count
end

local function insert_key(t, key, value)
  if key == nil or key ~= key then error("table index is " .. (key and "NaN" or "nil"), 2) end
  if value ~= nil then
    rawset(t, key, value)
    if not is_index(key) then record_key(t, key) end
  end
end

script_metatable.__newindex, list_metatable.__newindex, map_metatable.__newindex = insert_key, insert_key, insert_key

local function create_comparator(t)
  local sequence = sequences[t] or NO_KEYS
  return function(a, b)
    local a_rank, b_rank = sequence[a] or 0, sequence[b] or 0
    if a_rank ~= b_rank then return a_rank < b_rank end
    local a_type, b_type = type(a), type(b)
    if a_type ~= b_type then return a_type < b_type end
    if a_type == "number" or a_type == "string" then return a < b end
    return tostring(a) < tostring(b)
  end
end

local function list_keys(t)
  local keys, count, is_list = {}, 0, true
  for key in raw_next, t do
    count = count + 1
    keys[count], is_list = key, is_list and key == count
  end
  if not is_list then sort(keys, create_comparator(t)) end
  return keys
end

-- Skips the keys that were removed during the traversal.
local function find_entry(t, keys, start)
  for position = start, #keys do
    local key = keys[position]
    if t[key] ~= nil then return position, key, t[key] end
  end
  return #keys
end

local function check_table(t, function_name)
  if type(t) ~= "table" then
    error("bad argument #1 to '" .. function_name .. "' (table expected, got " .. type(t) .. ")", 3)
  end
end

-- `next(t)` is the usual test for an empty table, so it does not sort.
local function find_first_key(t)
  if t[1] ~= nil then return 1 end
  local precedes, first = create_comparator(t), nil
  for key in raw_next, t do
    if first == nil or precedes(key, first) then first = key end
  end
  return first
end

local function start_traversal(t)
  local keys, positions = list_keys(t), {}
  for position = 1, #keys do positions[keys[position]] = position end
  return { keys = keys, positions = positions }
end

function next(t, previous)
  check_table(t, "next")
  if previous == nil then
    local first = find_first_key(t)
    if first == nil then return nil end
    local traversal = traversals[t]
    if traversal then traversal.is_stale = true end
    return first, t[first]
  end
  local traversal = traversals[t]
  if not traversal or traversal.is_stale or not traversal.positions[previous] then
    -- The script may have removed `previous`, whose position is still needed.
    local is_removed = t[previous] == nil
    if is_removed then rawset(t, previous, true) end
    traversal = start_traversal(t)
    traversals[t] = traversal
    if is_removed then rawset(t, previous, nil) end
  end
  local _, key, value = find_entry(t, traversal.keys, traversal.positions[previous] + 1)
  if key == nil then return nil end
  return key, value
end

function pairs(t)
  check_table(t, "pairs")
  local keys, position = list_keys(t), 0
  return function()
    local key, value
    position, key, value = find_entry(t, keys, position + 1)
    return key, value
  end, t, nil
end

return function(t, literal_keys)
  for position = 1, #literal_keys do
    if t[literal_keys[position]] ~= nil then record_key(t, literal_keys[position]) end
  end
  return setmetatable(t, script_metatable)
end
