from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('shop', '0006_foreign_key'),
    ]

    operations = [
        migrations.AlterField(
            model_name='order',
            name='code',
            field=models.CharField(max_length=40, unique=True),
        ),
    ]
