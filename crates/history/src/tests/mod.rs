mod jobs;
mod journal;
