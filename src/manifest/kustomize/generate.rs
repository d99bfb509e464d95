//! `configMapGenerator` and `secretGenerator`.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::directory::KustomizationDirectory;
use super::enumerate_field_paths;
use super::resource::{KustomizeResource, ResourceId, ResourceNameIndex, set_metadata_field};
use super::spec::{GeneratorBehavior, GeneratorSpec};
use crate::api::object::set_metadata_entry;
use crate::manifest::{ManifestDocument, ManifestError};

pub(crate) fn run_generators(
    directory: &KustomizationDirectory<'_>,
    resources: &mut Vec<KustomizeResource>,
) -> Result<(), ManifestError> {
    let spec = &directory.spec;
    let config_maps = enumerate_field_paths("configMapGenerator", &spec.config_map_generator)
        .map(|entry| ("ConfigMap", entry));
    let secrets = enumerate_field_paths("secretGenerator", &spec.secret_generator)
        .map(|entry| ("Secret", entry));
    let mut name_index = None;
    for (kind, (field, generator)) in config_maps.chain(secrets) {
        let name_index =
            name_index.get_or_insert_with(|| ResourceNameIndex::from_resources(resources));
        let object = generate_object(directory, &field, kind, generator)?;
        let needs_hash_suffix = !(generator.options.disable_name_suffix_hash
            || spec.generator_options.disable_name_suffix_hash);
        let id = ResourceId::from_object(&object);
        match (
            name_index
                .find_resource(resources, &id)
                .map_err(|cause| directory.create_error(&field, cause))?,
            generator.behavior,
        ) {
            (None, GeneratorBehavior::Create) => {
                name_index.insert(&id.name, resources.len());
                resources.push(KustomizeResource {
                    needs_hash_suffix,
                    ..KustomizeResource::new(ManifestDocument {
                        object,
                        location: directory.location().clone(),
                    })
                });
            }
            (None, _) => {
                return Err(directory.create_error(
                    &field,
                    format!("cannot merge or replace {id}: no such resource"),
                ));
            }
            (Some(_), GeneratorBehavior::Create) => {
                return Err(directory.create_error(
                    &field,
                    format!("{id} already exists; set behavior to merge or replace"),
                ));
            }
            (Some(index), behavior) => {
                replace_generated_resource(&mut resources[index], object, behavior);
                resources[index].needs_hash_suffix &= needs_hash_suffix;
            }
        }
    }
    Ok(())
}

/// Replaces the object of `resource` by `new`. Keeps its name, labels and annotations, and with
/// `behavior: merge` its data.
fn replace_generated_resource(
    resource: &mut KustomizeResource,
    mut new: Value,
    behavior: GeneratorBehavior,
) {
    let mut old = resource.object.take();
    let merge_field = |old: &mut Value, new: &mut Value, key: &str| {
        let (Some(old), Some(new)) = (old.as_object_mut(), new.as_object_mut()) else {
            return;
        };
        let maps = [old.remove(key), new.remove(key)].into_iter().flatten();
        let merged: serde_json::Map<_, _> = maps
            .filter_map(|map| {
                if let Value::Object(map) = map {
                    Some(map)
                } else {
                    None
                }
            })
            .flatten()
            .collect();
        new.extend((!merged.is_empty()).then(|| (key.to_owned(), Value::Object(merged))));
    };
    for key in ["labels", "annotations"] {
        merge_field(&mut old["metadata"], &mut new["metadata"], key);
    }
    if behavior == GeneratorBehavior::Merge {
        for key in ["data", "binaryData"] {
            merge_field(&mut old, &mut new, key);
        }
    }
    set_metadata_field(&mut new, "name", &resource.id.name);
    set_metadata_field(&mut new, "namespace", &resource.id.namespace);
    resource.object = new;
}

fn generate_object(
    directory: &KustomizationDirectory<'_>,
    field: &str,
    kind: &str,
    generator: &GeneratorSpec,
) -> Result<Value, ManifestError> {
    if generator.name.is_empty() {
        return Err(directory.create_error(field, "name is missing"));
    }
    let mut object =
        json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": generator.name}});
    set_metadata_field(&mut object, "namespace", &generator.namespace);
    if kind == "Secret" {
        object["type"] = generator
            .secret_type
            .as_deref()
            .filter(|name| !name.is_empty())
            .unwrap_or("Opaque")
            .into();
        object["data"] = json!({});
    } else if generator.secret_type.is_some() {
        return Err(
            directory.create_error(&format!("{field}.type"), "is valid only in secretGenerator")
        );
    }
    for (key, bytes) in collect_generator_data(directory, field, generator)? {
        match (kind, std::str::from_utf8(&bytes)) {
            ("Secret", _) => object["data"][key] = encode_wrapped_base64(&bytes).into(),
            (_, Ok(text)) => object["data"][key] = text.into(),
            (_, Err(_)) => object["binaryData"][key] = encode_wrapped_base64(&bytes).into(),
        }
    }
    for options in [&directory.spec.generator_options, &generator.options] {
        for (key, value) in &options.labels {
            set_metadata_entry(&mut object, "labels", key, value);
        }
        for (key, value) in &options.annotations {
            set_metadata_entry(&mut object, "annotations", key, value);
        }
        if options.immutable {
            object["immutable"] = true.into();
        }
    }
    Ok(object)
}

fn collect_generator_data(
    directory: &KustomizationDirectory<'_>,
    field: &str,
    generator: &GeneratorSpec,
) -> Result<BTreeMap<String, Vec<u8>>, ManifestError> {
    let mut content = BTreeMap::new();
    let mut insert_entry =
        |field: &str, key: &str, value: Vec<u8>| match content.insert(key.to_owned(), value) {
            Some(_) => Err(directory.create_error(field, format!("duplicate key {key:?}"))),
            None => Ok(()),
        };
    let legacy_env = generator
        .env
        .iter()
        .map(|path| (format!("{field}.env"), path));
    for (field, path) in
        enumerate_field_paths(&format!("{field}.envs"), &generator.envs).chain(legacy_env)
    {
        let (_, text) = directory.read_text(&field, path)?;
        for line in text
            .lines()
            .map(str::trim_start)
            .filter(|line| !line.starts_with('#'))
        {
            let (key, value) = line.split_once('=').unwrap_or((line, ""));
            if !key.is_empty() {
                insert_entry(&field, key, value.into())?;
            }
        }
    }
    for (field, literal) in enumerate_field_paths(&format!("{field}.literals"), &generator.literals)
    {
        let (key, value) = (literal.split_once('=').filter(|(key, _)| !key.is_empty()))
            .ok_or_else(|| directory.create_error(&field, "expected KEY=VALUE"))?;
        let unquoted = ['"', '\'']
            .into_iter()
            .find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
        insert_entry(&field, key, unquoted.unwrap_or(value).into())?;
    }
    for (field, source) in enumerate_field_paths(&format!("{field}.files"), &generator.files) {
        let (key, path) = source
            .split_once('=')
            .unwrap_or((source.rsplit('/').next().unwrap_or(source), source));
        if key.is_empty() || path.is_empty() {
            return Err(directory.create_error(&field, "expected PATH or KEY=PATH"));
        }
        insert_entry(&field, key, directory.read_file(&field, path)?)?;
    }
    Ok(content)
}

/// Kustomize wraps long base64 values, and the name hash includes the line breaks.
fn encode_wrapped_base64(bytes: &[u8]) -> String {
    const LINE_LENGTH: usize = 70;
    let text = BASE64_STANDARD.encode(bytes);
    if text.len() < LINE_LENGTH {
        return text;
    }
    text.as_bytes()
        .chunks(LINE_LENGTH)
        .flat_map(|line| line.iter().copied().map(char::from).chain(['\n']))
        .collect()
}

pub(crate) fn append_hash_suffixes(resources: &mut [KustomizeResource]) {
    for resource in resources
        .iter_mut()
        .filter(|resource| resource.needs_hash_suffix)
    {
        resource.set_name(format!(
            "{}-{}",
            resource.id.name,
            compute_hash_suffix(&resource.object)
        ));
    }
}

fn compute_hash_suffix(object: &Value) -> String {
    let get_or_empty = |field: &str| object.get(field).cloned().unwrap_or_else(|| "".into());
    let mut hash_input = json!({"kind": object["kind"], "name": "", "data": get_or_empty("data")});
    let is_secret = object["kind"] == "Secret";
    if is_secret {
        hash_input["type"] = get_or_empty("type");
    }
    let extra_field = if is_secret {
        "stringData"
    } else {
        "binaryData"
    };
    if object[extra_field].is_object() {
        hash_input[extra_field] = object[extra_field].clone();
    }
    // Go's JSON encoder escapes these characters.
    let text = ['<', '>', '&', '\u{2028}', '\u{2029}']
        .into_iter()
        .fold(hash_input.to_string(), |text, character| {
            text.replace(character, &format!("\\u{:04x}", u32::from(character)))
        });
    let encode_digit = |digit| match digit {
        '0' => 'g',
        '1' => 'h',
        '3' => 'k',
        'a' => 'm',
        'e' => 't',
        other => other,
    };
    hex::encode(&Sha256::digest(text)[..5])
        .chars()
        .map(encode_digit)
        .collect()
}
