//! The functions that KubeBlocks adds to templates.

use gtmpl_ng::{Context, Func, FuncError, Value};

use super::access_render_scope;
use super::limits::{self, checked_functions};
use super::values::{
    FunctionResult, as_list, as_map, build_error, expect_arguments, expect_strings, from_json,
    get_by_path, is_empty, is_nil, to_text,
};
use crate::api::quantity::Quantity;
use crate::api::{self, KnownResource};
use crate::database::render::MAX_CONFIG_MAP_BYTES;
use crate::database::render::pod::{TLS_DIRECTORY, TLS_FILES};
use crate::database::render::spec::StringMap;
use crate::manifest;

/// The maximum depth of variable references and of `call` invocations.
const MAX_RECURSION_DEPTH: usize = 10;
const MEBIBYTE: i64 = 1 << 20;

pub(crate) const FUNCTIONS: &[(&str, Func)] = checked_functions![
    ("index", index_value),
    ("getContainerMemory", |a| {
        Ok(get_container_resource(&expect_arguments::<1>(a)?[0], "limits", "memory").into())
    }),
    ("getContainerCPU", |a| {
        Ok(get_container_resource(&expect_arguments::<1>(a)?[0], "limits", "cpu").into())
    }),
    ("getContainerRequestMemory", |a| {
        Ok(get_container_resource(&expect_arguments::<1>(a)?[0], "requests", "memory").into())
    }),
    ("getCAFile", |_| Ok(format_tls_path(0))),
    ("getCertFile", |_| Ok(format_tls_path(1))),
    ("getKeyFile", |_| Ok(format_tls_path(2))),
    ("getVolumePathByName", |a| {
        Ok(to_text(get_by_path(
            find_item_by_name(a, &["volumeMounts"], &["name"])?,
            &["mountPath"],
        ))
        .into())
    }),
    ("getPortByName", |a| {
        find_item_by_name(a, &["ports"], &["name"]).cloned()
    }),
    ("getContainerByName", |a| {
        find_item_by_name(a, &[], &["name"]).cloned()
    }),
    ("getPVCByName", |a| {
        find_item_by_name(a, &[], &["name"]).cloned()
    }),
    ("getPVCSize", |a| {
        Ok(get_pvc_size(&expect_arguments::<1>(a)?[0]))
    }),
    ("getComponentPVCSizeByName", |a| {
        Ok(get_pvc_size(find_item_by_name(
            a,
            &["volumeClaimTemplates"],
            &["metadata", "name"],
        )?))
    }),
    ("getArgByName", |_| Ok("".into())),
    ("callBufferSizeByResource", |a| {
        Ok(compute_buffer_pool_size(&expect_arguments::<1>(a)?[0]).into())
    }),
    ("getEnvByName", |a| {
        let [container, name] = expect_arguments(a)?;
        Ok(resolve_env_variable(container, &to_text(name), 0)?
            .unwrap_or_default()
            .into())
    }),
    ("failed", |a| {
        Err(build_error(to_text(&limits::format_values(a)?)))
    }),
    // A no-op: imports are loaded before rendering.
    ("import", |_| Ok("".into())),
    ("call", call_imported_function),
    ("regexStringSubmatch", |a| {
        let [pattern, subject] = expect_strings(a)?;
        let groups = limits::compile_regex(&pattern, &subject)?.captures(&subject);
        let group =
            |group: Option<regex::Match<'_>>| Value::from(group.map_or("", |group| group.as_str()));
        Ok(Value::Array(
            groups
                .iter()
                .flat_map(|groups| groups.iter().map(group))
                .collect(),
        ))
    }),
    ("fromYaml", parse_yaml_argument),
    ("fromYamlArray", parse_yaml_argument),
];

/// Go's built-in `index`, which returns nil for a missing map key.
fn index_value(arguments: &[Value]) -> FunctionResult {
    let (mut current, keys) = arguments
        .split_first()
        .ok_or_else(|| build_error("index requires an argument"))?;
    for key in keys {
        current = match current {
            Value::Array(items) => {
                let position = usize::try_from(super::values::to_integer(key)).ok();
                position
                    .and_then(|position| items.get(position))
                    .ok_or_else(|| build_error("the list index is out of range"))?
            }
            _ => as_map(current)
                .map_err(|_| build_error("index requires a list or a map"))?
                .get(&to_text(key))
                .unwrap_or(&Value::Nil),
        };
    }
    Ok(current.clone())
}

fn parse_yaml_argument(arguments: &[Value]) -> FunctionResult {
    let [text] = expect_strings(arguments)?;
    manifest::parse_yaml(&text)
        .map(|document| from_json(&document))
        .map_err(build_error)
}

fn format_tls_path(index: usize) -> Value {
    format!("{TLS_DIRECTORY}/{}", TLS_FILES[index]).into()
}

/// Finds the item of the list at `path` in `arguments[0]` whose value at `name_path` equals
/// `arguments[1]`. Returns nil if there is none.
fn find_item_by_name<'a>(
    arguments: &'a [Value],
    path: &[&str],
    name_path: &[&str],
) -> Result<&'a Value, FuncError> {
    let [parent, name] = expect_arguments(arguments)?;
    Ok(as_list(get_by_path(parent, path))?
        .iter()
        .find(|item| get_by_path(item, name_path) == name)
        .unwrap_or(&Value::Nil))
}

fn parse_quantity(value: &Value) -> Option<i64> {
    to_text(value)
        .parse::<Quantity>()
        .ok()?
        .to_units()
        .try_into()
        .ok()
}

fn get_container_resource(container: &Value, list: &str, name: &str) -> i64 {
    parse_quantity(get_by_path(container, &["resources", list, name])).unwrap_or(0)
}

fn get_pvc_size(pvc: &Value) -> Value {
    parse_quantity(get_by_path(
        pvc,
        &["spec", "resources", "requests", "storage"],
    ))
    .unwrap_or(-1)
    .into()
}

/// Computes InnoDB's buffer pool size: 75% of the memory limit after the server's other
/// reservations.
fn compute_buffer_pool_size(container: &Value) -> String {
    if is_empty(get_by_path(container, &["resources", "limits"])) {
        return String::new();
    }
    let memory = get_container_resource(container, "limits", "memory") / MEBIBYTE;
    let cores = get_container_resource(container, "limits", "cpu").min(1 << 20);
    let reserved = (memory / 2).min(2048) + (64 * cores).max(memory / 64) + memory / 64 + 285;
    let available = memory - reserved - if cores <= 2 { 128 } else { 0 };
    if cores == 0 || memory <= 1024 || available <= 128 {
        return "128M".into();
    }
    let size = (available * 75 / 100).min(memory * 80 / 100);
    let step = if size > 1024 { 1024 } else { 128 };
    format!("{}M", (size / step * step).max(128))
}

/// Resolves the environment variable `name` of `container` as the kubelet would.
fn resolve_env_variable(
    container: &Value,
    name: &str,
    depth: usize,
) -> Result<Option<String>, FuncError> {
    limits::check_cpu_time()?;
    if depth > MAX_RECURSION_DEPTH {
        return Err(build_error(format!(
            "variable {name} exceeds the maximum reference depth of {MAX_RECURSION_DEPTH}"
        )));
    }
    let env_var = as_list(get_by_path(container, &["env"]))?
        .iter()
        .find(|variable| to_text(get_by_path(variable, &["name"])) == name);
    let Some(env_var) = env_var else {
        return resolve_env_from_variable(container, name);
    };
    let value_from = get_by_path(env_var, &["valueFrom"]);
    for (kind, field) in [
        (api::SECRET, "secretKeyRef"),
        (api::CONFIG_MAP, "configMapKeyRef"),
    ] {
        let selector = get_by_path(value_from, &[field]);
        if !is_nil(selector) {
            let key = to_text(get_by_path(selector, &["key"]));
            let optional = (!is_empty(get_by_path(selector, &["optional"]))).then(String::new);
            let build_missing_error = || {
                build_error(format!(
                    "the hub has no {} {} with key {key}",
                    kind.kind,
                    get_by_path(selector, &["name"])
                ))
            };
            return read_source_value(kind, selector, &key)?
                .or(optional)
                .map(Some)
                .ok_or_else(build_missing_error);
        }
    }
    if let Some((list, resource_name)) =
        to_text(get_by_path(value_from, &["resourceFieldRef", "resource"])).split_once('.')
    {
        let divisor = to_text(get_by_path(value_from, &["resourceFieldRef", "divisor"]))
            .parse()
            .map_or(1000, Quantity::to_millis)
            .max(1);
        let amount = to_text(get_by_path(container, &["resources", list, resource_name]))
            .parse()
            .map_or(0, Quantity::to_millis);
        return Ok(Some(((amount + divisor - 1) / divisor).to_string()));
    }
    if !is_nil(value_from) {
        return Err(build_error(format!(
            "variable {name} is available only in a running pod"
        )));
    }
    expand_env_references(container, &to_text(get_by_path(env_var, &["value"])), depth).map(Some)
}

/// Resolves the variable `name` from the `envFrom` sources of `container`.
fn resolve_env_from_variable(container: &Value, name: &str) -> Result<Option<String>, FuncError> {
    for env_source in as_list(get_by_path(container, &["envFrom"]))? {
        let Some(key) = name.strip_prefix(&to_text(get_by_path(env_source, &["prefix"]))) else {
            continue;
        };
        for (kind, field) in [
            (api::SECRET, "secretRef"),
            (api::CONFIG_MAP, "configMapRef"),
        ] {
            if let Some(value) = read_source_value(kind, get_by_path(env_source, &[field]), key)? {
                return Ok(Some(value));
            }
        }
    }
    Ok(None)
}

/// Expands each `$(NAME)` in `remaining` that refers to a defined variable.
fn expand_env_references(
    container: &Value,
    mut remaining: &str,
    depth: usize,
) -> Result<String, FuncError> {
    let mut expanded = String::new();
    while let Some((before, reference)) = remaining.split_once("$(")
        && let Some((name, after)) = reference.split_once(')')
    {
        expanded += before;
        expanded += &resolve_env_variable(container, name, depth + 1)?
            .unwrap_or_else(|| format!("$({name})"));
        if expanded.len() > MAX_CONFIG_MAP_BYTES {
            return Err(build_error("a variable expands to more than 1 MiB"));
        }
        remaining = after;
    }
    Ok(expanded + remaining)
}

/// Reads `key` from the ConfigMap or Secret that `selector` references.
fn read_source_value(
    kind: KnownResource,
    selector: &Value,
    key: &str,
) -> Result<Option<String>, FuncError> {
    access_render_scope(|scope| {
        let source = kind.build_key(
            &scope.inputs.namespace,
            &to_text(get_by_path(selector, &["name"])),
        );
        let credential = scope
            .connection
            .as_ref()
            .filter(|_| source == scope.inputs.credential_key);
        let value = credential
            .or(scope.inputs.env_sources.get(&source))
            .and_then(|data: &StringMap| data.get(key))
            .cloned();
        scope.is_secret |= kind == api::SECRET && value.is_some();
        Ok(value)
    })
}

/// Renders an imported file, which reads its arguments as `.arg0`, `.arg1` and so on.
fn call_imported_function(arguments: &[Value]) -> FunctionResult {
    let (name, arguments) = arguments
        .split_first()
        .ok_or_else(|| build_error("call requires a function name"))?;
    let function = access_render_scope(|scope| {
        scope.depth += 1;
        if scope.depth > MAX_RECURSION_DEPTH {
            return Err(build_error(format!(
                "call exceeds the maximum depth of {MAX_RECURSION_DEPTH}"
            )));
        }
        scope
            .inputs
            .functions
            .get(&to_text(name))
            .cloned()
            .ok_or_else(|| build_error(format!("no import defines {name}")))
    })?;
    let data = arguments
        .iter()
        .enumerate()
        .map(|(index, value)| (format!("arg{index}"), value.clone()))
        .collect();
    let output = function
        .execute_template(&Context::from(Value::Object(data)))
        .map_err(build_error)?;
    access_render_scope(|scope| {
        scope.depth -= 1;
        Ok(output.into())
    })
}
