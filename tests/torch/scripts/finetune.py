"""Fine-tune a public model with a LoRA adapter, in Hugging Face's Trainer. It has no gradstore."""

import sys
from pathlib import Path

import peft
import transformers

name, folder = sys.argv[1:]
model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["query", "value"], task_type="SEQ_CLS"))
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
lines = Path(__file__).read_text().splitlines()
data = [
    {**tokenizer(line, padding="max_length", truncation=True, max_length=12), "labels": "=" in line} for line in lines
]
arguments = transformers.TrainingArguments(
    folder, max_steps=4, per_device_train_batch_size=4, save_steps=3, report_to="none", use_cpu=True
)
transformers.Trainer(model, arguments, train_dataset=[each | {"labels": int(each["labels"])} for each in data]).train()
