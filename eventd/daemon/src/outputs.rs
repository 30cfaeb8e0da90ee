//! The queue in which a service leaves what must follow from its calls.

use std::collections::VecDeque;

pub struct Outputs<T>(VecDeque<T>);

impl<T> Default for Outputs<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Outputs<T> {
    pub fn push(&mut self, output: T) {
        self.0.push_back(output);
    }

    /// Adds an output unless an equal one is waiting already.
    pub fn push_once(&mut self, output: T)
    where
        T: PartialEq,
    {
        if !self.0.contains(&output) {
            self.push(output);
        }
    }

    pub fn peek(&self) -> Option<&T> {
        self.0.front()
    }

    pub fn pop(&mut self) -> Option<T> {
        let output = self.0.pop_front();
        if output.is_none() {
            // A burst must not leave its memory behind.
            self.0.shrink_to(16);
        }
        output
    }
}
