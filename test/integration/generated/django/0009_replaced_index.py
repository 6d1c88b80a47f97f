from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('shop', '0008_not_null'),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name='order',
            name='orders_note',
        ),
        migrations.AddIndex(
            model_name='order',
            index=models.Index(fields=['note', 'code'], name='orders_note_code'),
        ),
    ]
