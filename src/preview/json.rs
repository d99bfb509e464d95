//! Serializes the JSON that commands print.

use std::fmt::Write;

use serde::Serialize;

/// Serializes `value` with indentation and no final newline. Unlike `serde_json`, it also escapes
/// DEL and the C1 control characters, which a terminal can interpret.
pub(crate) fn to_pretty_json(value: &impl Serialize) -> String {
    let json = serde_json::to_string_pretty(value).unwrap_or_default();
    // The UTF-8 encoding of each C1 character starts with 0xC2.
    if memchr::memchr2(0x7f, 0xc2, json.as_bytes()).is_none() {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' => _ = write!(escaped, "\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::manifest::to_yaml;

    #[test]
    fn json_and_yaml_escape_every_control_character() {
        for character in ('\0'..='\u{a1}').filter(|character| !"\n\t".contains(*character)) {
            let value = json!({format!("a{character}"): [format!("b{character}\nc"), character]});
            let json = to_pretty_json(&value);
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), value);
            for text in [json, to_yaml(&value)] {
                assert_eq!(
                    text.contains(character),
                    !character.is_control(),
                    "{text:?}"
                );
            }
        }
    }
}
