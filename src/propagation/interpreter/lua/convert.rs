//! Converts between JSON and Lua values. Unlike a naive conversion, it preserves integers above
//! 2^53 and the distinction between an empty list and an empty map.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use mlua::{Error, Lua, Result, Table};
use serde_json::{Map, Number, Value};

use super::check_render_cpu_time;
use crate::manifest::MAX_DEPTH;

/// The size limit of a decoded value. Tables can share subtables, so a small table can expand to a
/// very large document. An API server accepts 3 MiB.
const MAX_BYTES: usize = 16 << 20;
/// The size that is counted for each value, in addition to the length of a string.
const VALUE_OVERHEAD_BYTES: usize = 16;
/// The size that is counted for each table, whose map takes far more memory than a scalar.
const TABLE_OVERHEAD_BYTES: usize = 128;
const MAX_EXACT_FLOAT: f64 = (1_u64 << 53) as f64;

#[derive(Clone)]
pub(super) struct LuaJsonConverter {
    /// The metatables identify the origin of a table. Scripts cannot access them.
    script_metatable: Table,
    list_metatable: Table,
    map_metatable: Table,
    /// The original value of each integer that was rounded, keyed by the bits of the `f64`.
    rounded_integers: Arc<Mutex<HashMap<u64, Number>>>,
}

impl LuaJsonConverter {
    pub(super) fn new(lua: &Lua) -> Result<Self> {
        Ok(Self {
            script_metatable: lua.create_table()?,
            list_metatable: lua.create_table()?,
            map_metatable: lua.create_table()?,
            rounded_integers: Arc::default(),
        })
    }

    /// The metatables of the tables that a script constructs, of input lists and of input maps.
    pub(super) fn clone_metatables(&self) -> (Table, Table, Table) {
        (
            self.script_metatable.clone(),
            self.list_metatable.clone(),
            self.map_metatable.clone(),
        )
    }

    pub(super) fn encode_value(&self, lua: &Lua, value: &Value) -> Result<mlua::Value> {
        check_render_cpu_time()?;
        let (table, metatable) = match value {
            Value::Null => return Ok(mlua::Nil),
            Value::Bool(value) => return Ok(mlua::Value::Boolean(*value)),
            Value::String(text) => return lua.create_string(text).map(mlua::Value::String),
            Value::Number(number) => {
                let float = number.as_f64().unwrap_or_default();
                if float.abs() >= MAX_EXACT_FLOAT {
                    self.rounded_integers
                        .lock()
                        .unwrap_or_else(PoisonError::into_inner)
                        .insert(float.to_bits(), number.clone());
                }
                return Ok(mlua::Value::Number(float));
            }
            Value::Array(items) => {
                let table = lua.create_table_with_capacity(items.len(), 0)?;
                for item in items {
                    // A nil would truncate the list.
                    table.raw_push(if item.is_null() {
                        mlua::Value::NULL
                    } else {
                        self.encode_value(lua, item)?
                    })?;
                }
                (table, &self.list_metatable)
            }
            Value::Object(fields) => {
                let table = lua.create_table_with_capacity(0, fields.len())?;
                for (key, field) in fields {
                    table.raw_set(key.as_str(), self.encode_value(lua, field)?)?;
                }
                (table, &self.map_metatable)
            }
        };
        table.set_metatable(Some(metatable.clone()))?;
        Ok(mlua::Value::Table(table))
    }

    /// Converts `value` to JSON. An empty table that the script constructed could be a list or a
    /// map; as in Karmada, it decodes as null.
    pub(super) fn decode_value(&self, value: &mlua::Value) -> Result<Value> {
        self.decode_value_with_limits(value, MAX_DEPTH, &mut { MAX_BYTES })
    }

    fn decode_value_with_limits(
        &self,
        value: &mlua::Value,
        remaining_depth: usize,
        remaining_bytes: &mut usize,
    ) -> Result<Value> {
        check_render_cpu_time()?;
        let size = match value {
            mlua::Value::Table(_) => TABLE_OVERHEAD_BYTES,
            mlua::Value::String(text) => VALUE_OVERHEAD_BYTES + text.as_bytes().len(),
            _ => VALUE_OVERHEAD_BYTES,
        };
        *remaining_bytes = remaining_bytes.checked_sub(size).ok_or_else(|| {
            Error::runtime(format!(
                "returned a value larger than {} MiB",
                MAX_BYTES >> 20
            ))
        })?;
        match value {
            mlua::Nil | mlua::Value::LightUserData(_) => Ok(Value::Null),
            mlua::Value::Boolean(value) => Ok((*value).into()),
            mlua::Value::Integer(number) => self.decode_number(*number as f64),
            mlua::Value::Number(number) => self.decode_number(*number),
            mlua::Value::String(text) => Ok(text.to_str()?.to_owned().into()),
            mlua::Value::Table(_) if remaining_depth == 0 => Err(Error::runtime(format!(
                "returned a table that is cyclic or nested deeper than {MAX_DEPTH} levels"
            ))),
            mlua::Value::Table(table) => {
                self.decode_table(table, remaining_depth - 1, remaining_bytes)
            }
            other => Err(Error::runtime(format!(
                "returned a {}, which JSON cannot represent",
                other.type_name()
            ))),
        }
    }

    fn decode_number(&self, float: f64) -> Result<Value> {
        if let Some(exact) = self
            .rounded_integers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .get(&float.to_bits())
        {
            return Ok(exact.clone().into());
        }
        if float.fract() == 0.0 && float.abs() < i64::MAX as f64 {
            return Ok((float as i64).into());
        }
        Number::from_f64(float)
            .map(Value::from)
            .ok_or_else(|| Error::runtime("returned a number that is not finite"))
    }

    fn decode_table(
        &self,
        table: &Table,
        remaining_depth: usize,
        remaining_bytes: &mut usize,
    ) -> Result<Value> {
        let mut items = Vec::new();
        let mut fields = Map::new();
        for pair in table.pairs::<mlua::Value, mlua::Value>() {
            let (key, lua_value) = pair?;
            let value =
                self.decode_value_with_limits(&lua_value, remaining_depth, remaining_bytes)?;
            match self.decode_value_with_limits(&key, 0, remaining_bytes)? {
                Value::String(_) if value.is_null() => {}
                Value::String(key) => _ = fields.insert(key, value),
                Value::Number(index) if value.is_null() && lua_value.is_table() => {
                    items.push((index.as_i64(), Map::new().into()))
                }
                Value::Number(index) => items.push((index.as_i64(), value)),
                _ => {
                    return Err(Error::runtime(
                        "returned a table with a key that is neither a string nor a number",
                    ));
                }
            }
        }
        items.sort_by_key(|(index, _)| *index);
        match (
            items.is_empty(),
            fields.is_empty(),
            table
                .metatable()
                .filter(|metatable| *metatable != self.script_metatable),
        ) {
            (false, false, _) => Err(Error::runtime(
                "returned a table that is both a list and a map",
            )),
            (false, true, _) => Ok(items.into_iter().map(|(_, item)| item).collect()),
            (true, true, None) => Ok(Value::Null),
            (true, true, Some(metatable)) if metatable == self.list_metatable => {
                Ok(Value::Array(Vec::new()))
            }
            (true, ..) => Ok(fields.into()),
        }
    }
}
