"""From files to one data set: what each array means, and how the inputs fit together."""
