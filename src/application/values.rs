//! Merges an application's values from `valuesFrom`, `values` and Secret references.

use serde_json::{Map, Value, json};

use super::ObjectGetter;
use super::secret_reference::{parse_secret_reference, read_secret_key};
use crate::api::application::{ApplicationSpec, ValuesSource};
use crate::api::cluster::Cluster;
use crate::api::object::ObjectKey;
use crate::api::pointer::{iter_segments, push_segment};
use crate::api::secret::{decode_secret_text, merge_string_data};
use crate::api::variables::expand_name;
use crate::api::{CONFIG_MAP, SECRET};
use crate::manifest::parse_yaml;

const DEFAULT_VALUES_KEY: &str = "values.yaml";
/// Go prints a float from this magnitude with an exponent.
const MIN_EXPONENT_MAGNITUDE: u64 = 1_000_000;

/// The values of one render.
#[derive(Debug)]
pub(crate) struct MergedValues {
    pub(crate) values: Value,
    /// `values`, with a different string or number in place of each one from a Secret.
    pub(crate) redacted_values: Value,
}

/// The values of one entry of `valuesFrom`.
pub(crate) struct ValuesLayer {
    /// The index in `valuesFrom`.
    pub(crate) index: usize,
    pub(crate) source_key: ObjectKey,
    pub(crate) values: Value,
}

/// Merges `overlay` into `base` as helm merges values files: only maps are merged, and a null is
/// retained, so that it deletes the chart's default.
pub(crate) fn merge_values(base: &mut Value, overlay: Value) {
    match (base, overlay) {
        (Value::Object(base), Value::Object(overlay)) => {
            for (key, value) in overlay {
                merge_values(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, overlay) => *base = overlay,
    }
}

/// The JSON Pointers of the integers in `values` that a chart would print differently as floats.
pub(crate) fn list_large_integer_paths(values: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match values {
        Value::Object(fields) => {
            Vec::from_iter(fields.iter().map(|(key, value)| (key.clone(), value)))
        }
        Value::Array(items) => (0..)
            .map(|index: usize| index.to_string())
            .zip(items)
            .collect(),
        _ => {
            let magnitude = values.as_i64().unwrap_or_default().unsigned_abs();
            return Vec::from_iter((magnitude >= MIN_EXPONENT_MAGNITUDE).then(String::new));
        }
    };
    let list_child_paths = |(segment, child): (String, &Value)| {
        let mut prefix = String::new();
        push_segment(&mut prefix, &segment);
        let paths = list_large_integer_paths(child).into_iter();
        paths.map(move |path| format!("{prefix}{path}"))
    };
    children.into_iter().flat_map(list_child_paths).collect()
}

/// The argument of helm's `--set` for the value at `pointer`. `None` unless that is an integer.
pub(crate) fn format_integer_assignment(values: &Value, pointer: &str) -> Option<String> {
    let number = values.pointer(pointer)?.as_i64()?;
    let (mut path, mut node) = (String::new(), values);
    for segment in iter_segments(pointer) {
        if let Value::Array(items) = node {
            node = items.get(segment.parse::<usize>().ok()?)?;
            path += &format!("[{segment}]");
        } else {
            node = node.get(&*segment).filter(|_| !segment.is_empty())?;
            path.extend((!path.is_empty()).then_some('.'));
            // A backslash makes any character literal.
            path.extend(segment.chars().flat_map(|character| ['\\', character]));
        }
    }
    Some(format!("{path}={number}"))
}

/// Reads the entries of `valuesFrom` for `cluster`, in ascending precedence.
pub(crate) fn read_values_layers(
    spec: &ApplicationSpec,
    namespace: &str,
    cluster: &Cluster,
    get_object: &mut ObjectGetter,
) -> Result<Vec<ValuesLayer>, String> {
    let mut layers = Vec::new();
    for (index, source) in spec.values_from.iter().enumerate() {
        let layer = read_values_source(source, namespace, cluster, get_object)
            .map_err(|cause| format!("spec.valuesFrom[{index}]: {cause}"))?;
        layers.extend(layer.map(|(source_key, values)| ValuesLayer {
            index,
            source_key,
            values,
        }));
    }
    Ok(layers)
}

fn read_values_source(
    source: &ValuesSource,
    namespace: &str,
    cluster: &Cluster,
    get_object: &mut ObjectGetter,
) -> Result<Option<(ObjectKey, Value)>, String> {
    let (resource, reference) = match (&source.secret_ref, &source.config_map_ref) {
        (Some(reference), _) => (SECRET, reference),
        (_, Some(reference)) => (CONFIG_MAP, reference),
        _ => return Err("requires exactly one of secretRef and configMapRef".into()),
    };
    let source_key = resource.build_key(namespace, &expand_name(&reference.name, cluster)?);
    let data_key = match source.key.as_str() {
        "" => DEFAULT_VALUES_KEY,
        key => key,
    };
    let mut object = get_object(&source_key).unwrap_or_default();
    merge_string_data(&mut object);
    let text = match object["data"][data_key].as_str() {
        None if source.optional => return Ok(None),
        None if object.is_null() => return Err(format!("{source_key} does not exist")),
        None => return Err(format!("{source_key} has no key {data_key:?}")),
        Some(text) if resource == CONFIG_MAP => text.to_owned(),
        Some(_) => decode_secret_text(&object, data_key)
            .ok_or_else(|| format!("key {data_key:?} of {source_key} is not UTF-8"))?,
    };
    if !source.target_path.is_empty() {
        let segments = source.target_path.rsplit('.');
        let values = segments.fold(Value::from(text), |value, key| json!({key: value}));
        return Ok(Some((source_key, values)));
    }
    let error_prefix = format!("key {data_key:?} of {source_key}");
    match parse_yaml(&text) {
        Ok(Value::Null) => Ok(None),
        Ok(values @ Value::Object(_)) => Ok(Some((source_key, values))),
        Ok(_) => Err(format!(
            "{error_prefix} is not a YAML map; set targetPath to use it as one value"
        )),
        // The parser's message can quote a key or an alias.
        Err(error) if resource == SECRET => Err(format!(
            "{error_prefix} is not valid YAML (line {})",
            error.line
        )),
        Err(error) => Err(format!("{error_prefix}: {error}")),
    }
}

/// Merges the values of `spec` for `cluster`. References are resolved in `namespace`.
pub(crate) fn resolve_values(
    spec: &ApplicationSpec,
    namespace: &str,
    cluster: &Cluster,
    get_object: &mut ObjectGetter,
) -> Result<MergedValues, String> {
    let mut merged = MergedValues {
        values: Map::new().into(),
        redacted_values: Map::new().into(),
    };
    for layer in read_values_layers(spec, namespace, cluster, get_object)? {
        let mut redacted_values = layer.values.clone();
        if SECRET.matches_key(&layer.source_key) {
            redact_scalars(&mut redacted_values);
        }
        merge_values(&mut merged.values, layer.values);
        merge_values(&mut merged.redacted_values, redacted_values);
    }
    let mut values = Value::from(spec.values.clone());
    let mut redacted_values = values.clone();
    resolve_references(&mut values, &mut redacted_values, namespace, get_object)?;
    merge_values(&mut merged.values, values);
    merge_values(&mut merged.redacted_values, redacted_values);
    Ok(merged)
}

/// `value` and `redacted_value` are equal on entry.
fn resolve_references(
    value: &mut Value,
    redacted_value: &mut Value,
    namespace: &str,
    get_object: &mut ObjectGetter,
) -> Result<(), String> {
    if let Some((name, key)) = parse_secret_reference(value) {
        let bytes = read_secret_key(namespace, (name, key), get_object)?;
        let text = String::from_utf8(bytes).map_err(|_| {
            let secret_key = SECRET.build_key(namespace, name);
            format!("key {key:?} of {secret_key} is not UTF-8")
        })?;
        *value = text.into();
        redacted_value.clone_from(value);
        redact_scalars(redacted_value);
        return Ok(());
    }
    let children: Vec<_> = match (value, redacted_value) {
        (Value::Object(fields), Value::Object(others)) => {
            fields.values_mut().zip(others.values_mut()).collect()
        }
        (Value::Array(items), Value::Array(others)) => items.iter_mut().zip(others).collect(),
        _ => Vec::new(),
    };
    children
        .into_iter()
        .try_for_each(|(child, redacted_child)| {
            resolve_references(child, redacted_child, namespace, get_object)
        })
}

/// Booleans and empty strings are retained, since they select which templates are rendered.
fn redact_scalars(value: &mut Value) {
    match value {
        Value::String(text) if text.is_empty() => {}
        Value::String(text) => *text = "redacted".into(),
        Value::Number(number) => *value = json!(if number.as_f64() == Some(1.0) { 2 } else { 1 }),
        Value::Array(items) => items.iter_mut().for_each(redact_scalars),
        Value::Object(fields) => fields.values_mut().for_each(redact_scalars),
        Value::Null | Value::Bool(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::object::ObjectExt;
    use crate::application::secret_reference::build_secret_reference;

    fn resolve_spec(mut spec: Value) -> Result<MergedValues, String> {
        let build_object = |kind: &str, name: &str, field: &str, data: Value| {
            json!({
                "apiVersion": "v1",
                "kind": kind,
                "metadata": {"name": name, "namespace": "shop"},
                field: data,
            })
        };
        let secret_data = json!({
            "values.yaml": "db: {user: admin, port: 5433}",
            "password": "hunter2",
            "invalid": "a: *hunter2",
        });
        let config_data = json!({"values.yaml": "db: {user: nobody, host: a}\nreplicas: 1"});
        let objects = [
            build_object("Secret", "db-eu", "stringData", secret_data),
            build_object("ConfigMap", "base", "data", config_data),
        ];
        let mut cluster = Cluster::default();
        cluster.spec.region = "eu".into();
        spec["source"] = json!({});
        let spec = serde_json::from_value(spec).unwrap();
        resolve_values(&spec, "shop", &cluster, &mut |key| {
            objects
                .iter()
                .find(|object| object.to_key() == *key)
                .cloned()
        })
    }

    #[test]
    fn values_merge_in_order_and_redact_only_secret_sources() {
        let merged = resolve_spec(json!({
            "valuesFrom": [
                {"configMapRef": {"name": "base"}},
                {"secretRef": {"name": "db-${cluster.region}"}},
                {"secretRef": {"name": "db-eu"}, "key": "password", "targetPath": "db.password"},
                {"secretRef": {"name": "absent"}, "optional": true},
            ],
            "values": {"replicas": null, "tokens": [build_secret_reference("db-eu", "password")]},
        }))
        .unwrap();
        let build_expected = |user: &str, port: u32, password: &str| {
            json!({
                "db": {"host": "a", "user": user, "port": port, "password": password},
                "replicas": null,
                "tokens": [password],
            })
        };
        assert_eq!(merged.values, build_expected("admin", 5433, "hunter2"));
        assert_eq!(
            merged.redacted_values,
            build_expected("redacted", 1, "redacted")
        );
    }

    #[test]
    fn large_integers_become_escaped_assignments() {
        let values = json!({"a.b": [null, {"c/": -1_000_000}], "small": 999_999, "float": 1e7});
        assert_eq!(list_large_integer_paths(&values), ["/a.b/1/c~1"]);
        assert_eq!(
            format_integer_assignment(&values, "/a.b/1/c~1").unwrap(),
            r"\a\.\b[1].\c\/=-1000000"
        );
        for pointer in ["/float", "/absent", "/a.b", "invalid"] {
            assert_eq!(format_integer_assignment(&values, pointer), None);
        }
    }

    #[test]
    fn values_errors_name_the_source_and_no_secret_value() {
        for (name, key, expected) in [
            ("absent", "", "Secret shop/absent does not exist"),
            ("db-eu", "other", r#"Secret shop/db-eu has no key "other""#),
            (
                "db-eu",
                "invalid",
                r#"key "invalid" of Secret shop/db-eu is not valid YAML (line 1)"#,
            ),
            (
                "${cluster.provider}",
                "",
                "${cluster.provider} is unset for this cluster",
            ),
        ] {
            let spec = json!({"valuesFrom": [{"secretRef": {"name": name}, "key": key}]});
            assert_eq!(
                resolve_spec(spec).unwrap_err(),
                format!("spec.valuesFrom[0]: {expected}")
            );
        }
    }
}
