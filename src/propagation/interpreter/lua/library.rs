//! The library available to scripts: a subset of Lua's standard library, and Karmada's `kube`
//! module.

use mlua::{
    Error, ExternalResult, Function, IntoLua, Lua, LuaString, MultiValue, Result, Table, Variadic,
};
use serde_json::{Value, json};

use super::CallTimer;
use super::convert::LuaJsonConverter;
use super::pattern::{self, MatchMode, PatternCapture};
use crate::api::object::as_items;
use crate::api::quantity::Quantity;
use crate::propagation::interpreter::{PodResources, dependencies};

/// Installs the library in `lua`, and returns the function that wraps table constructors.
pub(super) fn install_library(
    lua: &Lua,
    converter: &LuaJsonConverter,
    deadline: CallTimer,
) -> Result<Function> {
    let track_function = lua
        .load(include_str!("order.lua"))
        .set_name("=library")
        .call(converter.clone_metatables())?;
    let find = lua.create_function(
        move |lua, (text, pattern, start_index, is_plain): (_, _, _, bool)| {
            let mode = if is_plain {
                MatchMode::Literal
            } else {
                MatchMode::Pattern
            };
            find_pattern_in_string(lua, text, pattern, start_index, mode, &deadline)
        },
    )?;
    lua.load(include_str!("prelude.lua"))
        .set_name("=library")
        .call::<()>((create_kube_module(lua, converter)?, find))?;
    Ok(track_function)
}

/// Implements `string.find` with a matcher that checks `deadline`.
fn find_pattern_in_string(
    lua: &Lua,
    text: LuaString,
    pattern: LuaString,
    start_index: Option<i64>,
    mode: MatchMode,
    deadline: &CallTimer,
) -> Result<MultiValue> {
    let text = text.as_bytes();
    let length = text.len() as i64;
    let start_index = start_index
        .map_or(0, |start_index| {
            if start_index < 0 {
                length + start_index
            } else {
                start_index - 1
            }
        })
        .clamp(0, length) as usize;
    let pattern = pattern.as_bytes();
    // As in Lua, a closing bracket alone is not a metacharacter.
    let has_metacharacter = pattern.iter().any(|byte| b"^$*+?.([%-".contains(byte));
    let mode = if has_metacharacter {
        mode
    } else {
        MatchMode::Literal
    };
    let Some((match_range, captures)) =
        pattern::find_first_match(&text, &pattern, start_index, mode, deadline)?
    else {
        return Ok(MultiValue::from_vec(vec![mlua::Nil]));
    };
    let captures = captures.into_iter().map(|capture| match capture {
        PatternCapture::Text(range) => lua.create_string(&text[range])?.into_lua(lua),
        PatternCapture::Position(offset) | PatternCapture::Open(offset) => {
            (offset + 1).into_lua(lua)
        }
    });
    [
        (match_range.start + 1).into_lua(lua),
        match_range.end.into_lua(lua),
    ]
    .into_iter()
    .chain(captures)
    .collect()
}

type JsonFunction = fn(&[Value]) -> Result<Value>;

fn create_kube_module(lua: &Lua, converter: &LuaJsonConverter) -> Result<Table> {
    let functions: [(&str, JsonFunction); 4] = [
        ("resourceAdd", |quantities| {
            Ok(json!(
                quantities
                    .iter()
                    .try_fold(Quantity::default(), add_quantity)?
            ))
        }),
        ("getResourceQuantity", |quantities| {
            Ok(json!(
                add_quantity(Quantity::default(), get_argument(quantities, 0))?.to_f64()
            ))
        }),
        ("accuratePodRequirements", |arguments| {
            compute_pod_requirements(get_argument(arguments, 0))
        }),
        ("getPodDependencies", |arguments| {
            let namespace = get_argument(arguments, 1).as_str().unwrap_or("default");
            Ok(json!(dependencies::list_pod_dependencies(
                &get_argument(arguments, 0)["spec"],
                namespace
            )))
        }),
    ];
    let module = lua.create_table()?;
    for (name, function) in functions {
        let converter = converter.clone();
        let wrapped = lua.create_function(move |lua, arguments: Variadic<mlua::Value>| {
            // The arguments are decoded as one list, so that the size limit applies to their total.
            let non_nil_arguments = arguments.into_iter().map(|value| {
                if value.is_nil() {
                    mlua::Value::NULL
                } else {
                    value
                }
            });
            let arguments = converter.decode_value(&mlua::Value::Table(
                lua.create_sequence_from(non_nil_arguments)?,
            ))?;
            converter.encode_value(lua, &function(as_items(&arguments))?)
        })?;
        module.set(name, wrapped)?;
    }
    Ok(module)
}

fn get_argument(arguments: &[Value], index: usize) -> &Value {
    arguments.get(index).unwrap_or(&Value::Null)
}

fn add_quantity(sum: Quantity, quantity: &Value) -> Result<Quantity> {
    if quantity.is_null() {
        Ok(sum)
    } else {
        Ok(sum + Quantity::from_json(quantity).map_err(Error::external)?)
    }
}

fn compute_pod_requirements(pod_template: &Value) -> Result<Value> {
    let spec = &pod_template["spec"];
    let resources = PodResources::from_pod(pod_template, "").into_lua_err()?;
    let node_affinity = &spec["affinity"]["nodeAffinity"];
    Ok(json!({
        "resourceRequest": resources.compute_requests(),
        "nodeClaim": {
            "nodeSelector": spec["nodeSelector"],
            "tolerations": spec["tolerations"],
            "hardNodeAffinity": node_affinity["requiredDuringSchedulingIgnoredDuringExecution"],
        },
    }))
}
