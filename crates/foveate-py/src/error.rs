//! The library's errors as the exceptions of `foveate.errors`.

use std::io::{self, ErrorKind};

use foveate::{Error, data};
use pyo3::{PyErr, import_exception};

import_exception!(foveate.errors, FoveateError);
import_exception!(foveate.errors, InvalidError);
import_exception!(foveate.errors, WrongTypeError);
import_exception!(foveate.errors, DeviceError);
import_exception!(foveate.errors, FileError);
import_exception!(foveate.errors, MissingFileError);
import_exception!(foveate.errors, ExistingFileError);

/// The exception for an error.
pub fn exception(error: Error) -> PyErr {
    match &error {
        Error::Data(data::Error::File { path, cause, .. }) => {
            let Some((text, code)) = system_error(cause) else {
                return InvalidError::new_err(error.to_string());
            };
            let arguments = (code, text.to_owned(), path.clone().into_os_string());
            match io::Error::from_raw_os_error(code).kind() {
                ErrorKind::NotFound => MissingFileError::new_err(arguments),
                ErrorKind::AlreadyExists => ExistingFileError::new_err(arguments),
                _ => FileError::new_err(arguments),
            }
        }
        Error::Engine(_) => DeviceError::new_err(error.to_string()),
        // As serde words it.
        Error::Invalid(cause) if cause.starts_with("invalid type") => {
            WrongTypeError::new_err(error.to_string())
        }
        _ => InvalidError::new_err(error.to_string()),
    }
}

/// The library keeps a cause as text, which ends with the system's code if the system refused.
fn system_error(cause: &str) -> Option<(&str, i32)> {
    let (text, code) = cause.strip_suffix(')')?.rsplit_once(" (os error ")?;
    Some((text, code.parse().ok()?))
}

/// Reads the settings that the package wrote.
pub fn parse<T: serde::de::DeserializeOwned>(json: &str) -> Result<T, PyErr> {
    // As TOML, whose messages name the key, and give no place in a text that the user never saw.
    let value: toml::Value = serde_json::from_str(json).map_err(|cause| exception(Error::invalid(cause)))?;
    value.try_into().map_err(|cause| exception(Error::invalid(cause.to_string().trim().replace('\n', " "))))
}
