//! The scope, names, fields and merge strategies of built-in kinds, from Kubernetes' OpenAPI
//! documents.
//!
//! `builtin.txt` combines several Kubernetes versions, and a test compares it with a real API
//! server. Each line is `kind API_VERSION KIND TYPE SCOPE NAME...` or `type TYPE FIELD...`. A field
//! is `NAME[!]:TYPE[@set|@whole|@KEY[,KEY]]`, where `!` means required.
//! [`FieldType::from_type_name`] defines `TYPE`.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde_json::Value;

use crate::api::object::{ObjectExt, get_api_group};

/// The patch strategy of a field.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum MergeStrategy {
    /// Maps are merged and lists are replaced.
    #[default]
    Standard,
    /// List items are matched by a merge key, and by a secondary key if there is one.
    MergeByKey(&'static str, Option<&'static str>),
    /// Scalars that the list lacks are added.
    SetUnion,
    /// The value is replaced, even if it is a map.
    Replace,
}

/// The type of a field of a built-in kind.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum FieldType {
    /// Any JSON value.
    #[default]
    Any,
    /// A string.
    String,
    /// A string in base64.
    Bytes,
    /// `true` or `false`.
    Boolean,
    /// A signed 32-bit integer.
    Int32,
    /// A signed 64-bit integer.
    Int64,
    /// A floating-point number.
    Number,
    /// A signed 32-bit integer or a string.
    IntOrString,
    /// A number, or a string such as `250m`.
    Quantity,
    /// A list, with the unparsed type of its items.
    List(&'static str),
    /// A map with arbitrary keys, with the unparsed type of its values.
    Map(&'static str),
    /// A map with fixed fields, with the name of its type.
    Struct(&'static str),
}

impl FieldType {
    fn from_type_name(text: &'static str) -> Self {
        match text {
            "any" => Self::Any,
            "string" => Self::String,
            "byte" => Self::Bytes,
            "boolean" => Self::Boolean,
            "int32" => Self::Int32,
            "int64" => Self::Int64,
            "number" => Self::Number,
            "int-or-string" => Self::IntOrString,
            "quantity" => Self::Quantity,
            _ if let Some(item_type) = text.strip_prefix("[]") => Self::List(item_type),
            _ if let Some(value_type) = text.strip_prefix("{}") => Self::Map(value_type),
            _ => Self::Struct(text),
        }
    }

    /// Returns the type of `object`, or `None` unless its kind is built in at its `apiVersion`.
    pub(crate) fn from_object(object: &Value) -> Option<Self> {
        let kind = find_kind(object.api_version(), object.kind())?;
        (kind.api_version == object.api_version()).then_some(Self::Struct(kind.type_name))
    }

    /// Returns the item type of a list, or `Any` for other types.
    pub(crate) fn get_item_type(self) -> Self {
        if let Self::List(item_type) = self {
            Self::from_type_name(item_type)
        } else {
            Self::Any
        }
    }

    /// Returns the type of the value at `key`, or `None` if this type has no such key.
    pub(crate) fn get_child_type(self, key: &str) -> Option<Self> {
        match self {
            Self::Map(value_type) => Some(Self::from_type_name(value_type)),
            Self::Struct(type_name) => {
                find_declared_field(type_name, key).map(|field| field.field_type)
            }
            _ => None,
        }
    }

    /// Describes the type for messages, such as `a list`.
    pub(crate) fn describe_type(self) -> &'static str {
        match self {
            Self::Any => "a JSON value",
            Self::String => "a string",
            Self::Bytes => "a string in base64",
            Self::Boolean => "a Boolean",
            Self::Int32 => "a 32-bit integer",
            Self::Int64 => "a 64-bit integer",
            Self::Number => "a number",
            Self::IntOrString => "a 32-bit integer or a string",
            Self::Quantity => "a quantity such as 250m, 2 or 1.5Gi",
            Self::List(_) => "a list",
            Self::Map(_) | Self::Struct(_) => "a map",
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FieldSchema {
    pub(crate) field_type: FieldType,
    pub(crate) strategy: MergeStrategy,
    pub(crate) required: bool,
}

impl FieldSchema {
    /// Returns the struct type name of the field or of its items, or an empty string.
    pub(crate) fn get_type_name(self) -> &'static str {
        match (self.field_type, self.field_type.get_item_type()) {
            (FieldType::Struct(type_name), _) | (_, FieldType::Struct(type_name)) => type_name,
            _ => "",
        }
    }
}

struct BuiltInKind {
    api_version: &'static str,
    type_name: &'static str,
    namespaced: bool,
    names: Vec<&'static str>,
}

fn iter_table_rows(prefix: &'static str) -> impl Iterator<Item = std::str::Split<'static, char>> {
    include_str!("builtin.txt")
        .lines()
        .filter_map(move |line| Some(line.strip_prefix(prefix)?.split(' ')))
}

static KINDS: LazyLock<HashMap<&str, Vec<BuiltInKind>>> = LazyLock::new(|| {
    let mut kinds: HashMap<_, Vec<_>> = HashMap::new();
    for words in iter_table_rows("kind ") {
        if let [api_version, kind, type_name, scope, ref names @ ..] = words.collect::<Vec<_>>()[..]
        {
            let namespaced = scope == "namespaced";
            kinds.entry(kind).or_default().push(BuiltInKind {
                api_version,
                type_name,
                namespaced,
                names: names.to_vec(),
            });
        }
    }
    kinds
});

static TYPES: LazyLock<HashMap<&str, Vec<(&str, FieldSchema)>>> = LazyLock::new(|| {
    iter_table_rows("type ")
        .filter_map(|mut words| Some((words.next()?, words.map(parse_field).collect())))
        .collect()
});

fn parse_field(token: &'static str) -> (&'static str, FieldSchema) {
    let (name_and_type, strategy) = token.split_once('@').unwrap_or((token, ""));
    let (name, type_name) = name_and_type
        .split_once(':')
        .unwrap_or((name_and_type, "any"));
    let strategy = match (strategy, strategy.split_once(',')) {
        ("", _) => MergeStrategy::Standard,
        ("set", _) => MergeStrategy::SetUnion,
        ("whole", _) => MergeStrategy::Replace,
        (_, Some((key, secondary_key))) => MergeStrategy::MergeByKey(key, Some(secondary_key)),
        (key, None) => MergeStrategy::MergeByKey(key, None),
    };
    let field = FieldSchema {
        field_type: FieldType::from_type_name(type_name),
        strategy,
        required: name.ends_with('!'),
    };
    (name.trim_end_matches('!'), field)
}

/// Finds `kind` in the group of `api_version`, preferring that version.
fn find_kind(api_version: &str, kind: &str) -> Option<&'static BuiltInKind> {
    let versions = KINDS
        .get(kind)?
        .iter()
        .filter(|candidate| get_api_group(candidate.api_version) == get_api_group(api_version));
    versions.max_by_key(|candidate| candidate.api_version == api_version)
}

/// Whether `kind` is namespaced. Returns `None` unless it is built in.
pub fn is_namespaced(api_version: &str, kind: &str) -> Option<bool> {
    find_kind(api_version, kind).map(|kind| kind.namespaced)
}

/// Whether `kind` is built into Kubernetes at `api_version`.
pub(crate) fn is_built_in(api_version: &str, kind: &str) -> bool {
    find_kind(api_version, kind).is_some_and(|kind| kind.api_version == api_version)
}

/// Whether Kubernetes has a built-in kind in `group`.
pub(crate) fn is_built_in_group(group: &str) -> bool {
    (KINDS.values().flatten()).any(|kind| get_api_group(kind.api_version) == group)
}

/// Returns the plural and short names of a built-in kind.
pub(crate) fn get_resource_names(api_version: &str, kind: &str) -> &'static [&'static str] {
    find_kind(api_version, kind).map_or(&[], |kind| &kind.names)
}

/// Returns the schema type name of `object`, if its kind is built in.
pub(crate) fn find_type_name(object: &Value) -> Option<&'static str> {
    find_kind(object.api_version(), object.kind()).map(|kind| kind.type_name)
}

/// Lists the fields of `type_name`, sorted by name.
pub(crate) fn list_fields(type_name: &str) -> &'static [(&'static str, FieldSchema)] {
    TYPES.get(type_name).map_or(&[], Vec::as_slice)
}

fn find_declared_field(type_name: &str, name: &str) -> Option<FieldSchema> {
    let fields = list_fields(type_name);
    fields
        .binary_search_by_key(&name, |(name, _)| name)
        .ok()
        .map(|index| fields[index].1)
}

/// Returns the schema of the field `name`. `metadata` has a schema even in custom kinds.
pub(crate) fn get_field_schema(type_name: &str, name: &str) -> FieldSchema {
    match name {
        "metadata" => FieldSchema {
            field_type: FieldType::Struct("ObjectMeta"),
            ..FieldSchema::default()
        },
        _ => find_declared_field(type_name, name).unwrap_or_default(),
    }
}
