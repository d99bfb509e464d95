//! Parses a configuration file into flat key-value parameters.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::definition::FormatterConfig;
use super::spec::StringMap;
use crate::manifest;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ConfigFileFormat {
    Ini,
    Yaml,
    Json,
    Xml,
    Hcl,
    Toml,
    Dotenv,
    Properties,
    PropsPlus,
    Redis,
}

/// Joins nested keys with dots. Errors never quote `text`, which may contain a password.
pub(crate) fn parse_parameters(
    formatter: &FormatterConfig,
    text: &str,
) -> Result<StringMap, String> {
    parse_all_occurrences(formatter, text).map(|(parameters, _)| parameters)
}

/// A key, and a value that a later line with the same key replaces.
pub(crate) type ReplacedParameter = (String, String);

/// Like [`parse_parameters`], and also returns the values that it discards.
pub(crate) fn parse_all_occurrences(
    formatter: &FormatterConfig,
    text: &str,
) -> Result<(StringMap, Vec<ReplacedParameter>), String> {
    let mut parameters = StringMap::new();
    let mut replaced = Vec::new();
    match formatter
        .format
        .ok_or("the ConfigConstraint has no formatterConfig.format")?
    {
        ConfigFileFormat::Xml | ConfigFileFormat::Hcl => {
            return Err("xml and hcl files cannot be read as parameters".into());
        }
        ConfigFileFormat::Yaml | ConfigFileFormat::Json => {
            let document =
                manifest::parse_yaml(text).map_err(|_| "the file is not valid YAML or JSON")?;
            flatten_document("", &document, &mut parameters);
        }
        format => {
            let main_section = formatter.ini_config["sectionName"]
                .as_str()
                .unwrap_or_default();
            replaced = parse_lines(format, main_section, text, &mut parameters);
        }
    }
    Ok((parameters, replaced))
}

fn flatten_document(path: &str, value: &Value, parameters: &mut StringMap) {
    match value {
        Value::Object(map) => {
            for (key, child) in map {
                flatten_document(&qualify_key(path, key), child, parameters);
            }
        }
        _ if path.is_empty() => {}
        Value::Null => drop(parameters.insert(path.to_owned(), String::new())),
        Value::String(text) => drop(parameters.insert(path.to_owned(), text.clone())),
        other => drop(parameters.insert(path.to_owned(), other.to_string())),
    }
}

fn qualify_key(section: &str, key: &str) -> String {
    if section.is_empty() {
        key.to_owned()
    } else {
        format!("{section}.{key}")
    }
}

fn parse_lines(
    format: ConfigFileFormat,
    main_section: &str,
    text: &str,
    parameters: &mut StringMap,
) -> Vec<ReplacedParameter> {
    let mut replaced = Vec::new();
    let is_properties = matches!(
        format,
        ConfigFileFormat::Properties | ConfigFileFormat::PropsPlus
    );
    let mut section = "";
    let mut lines = text.lines().map(str::trim);
    while let Some(raw_line) = lines.next() {
        if raw_line.is_empty() || raw_line.starts_with(['#', ';', '!']) {
            continue;
        }
        if let Some(name) = raw_line
            .strip_prefix('[')
            .and_then(|remainder| remainder.strip_suffix(']'))
        {
            section = if name == main_section { "" } else { name };
            continue;
        }
        let mut line = raw_line
            .strip_prefix("export ")
            .filter(|_| format == ConfigFileFormat::Dotenv)
            .unwrap_or(raw_line)
            .to_owned();
        while line.ends_with('\\') {
            line.pop();
            line.push_str(lines.next().unwrap_or_default());
        }
        let separators: &[char] = match format {
            ConfigFileFormat::Redis => &[' ', '\t'],
            _ if is_properties => &['=', ':', ' ', '\t'],
            _ => &['='],
        };
        let (key, remainder) = line.split_at(line.find(separators).unwrap_or(line.len()));
        let remainder = remainder.trim_start();
        let value = remainder
            .strip_prefix(separators)
            .unwrap_or(remainder)
            .trim();
        let unquoted = ['"', '\'']
            .iter()
            .find_map(|quote| value.strip_prefix(*quote)?.strip_suffix(*quote));
        let value = if is_properties {
            value
        } else {
            unquoted.unwrap_or(value)
        };
        let key = qualify_key(section, key.trim());
        if let Some(previous) = parameters
            .get(&key)
            .filter(|_| format != ConfigFileFormat::Redis)
        {
            replaced.push((key.clone(), previous.clone()));
        }
        let stored_value = parameters.entry(key).or_default();
        // Redis directives such as `save` are cumulative, so repeated values are concatenated.
        *stored_value = if format == ConfigFileFormat::Redis && !stored_value.is_empty() {
            format!("{stored_value} {value}")
        } else {
            value.to_owned()
        };
    }
    replaced
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn parse_parameters_flattens_each_format() {
        for (format, text, expected) in [
            (
                ConfigFileFormat::Yaml,
                "A: 1\nb: {c: x y}",
                json!({"A": "1", "b.c": "x y"}),
            ),
            (ConfigFileFormat::Yaml, "# nothing", json!({})),
            (
                ConfigFileFormat::Ini,
                "[main]\na = 1\nflag\n[client]\nb='2'",
                json!({"a": "1", "flag": "", "client.b": "2"}),
            ),
            (
                ConfigFileFormat::Dotenv,
                "# c\r\nexport A=\"x=y\"\r\n",
                json!({"A": "x=y"}),
            ),
            (
                ConfigFileFormat::Properties,
                "a : 1\nb = x,\\\n  y\nc=",
                json!({"a": "1", "b": "x,y", "c": ""}),
            ),
            (
                ConfigFileFormat::Redis,
                "save 1 2\nsave 3 4",
                json!({"save": "1 2 3 4"}),
            ),
        ] {
            let formatter = FormatterConfig {
                format: Some(format),
                ini_config: json!({"sectionName": "main"}),
            };
            assert_eq!(
                json!(parse_parameters(&formatter, text).unwrap()),
                expected,
                "{text}"
            );
        }
    }
}
